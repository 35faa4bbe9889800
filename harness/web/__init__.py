"""The dashboard: a JSON API over the service in `api/`, and the page that uses it in `static/`."""

"""The routes under `/api/v1`. Each checks its arguments, and hands them to one function of the service."""

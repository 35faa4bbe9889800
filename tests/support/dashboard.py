"""A real `harness ui`, and a client that holds every answer against the API's own schema."""

import functools
import json
import re
import signal
import subprocess

import jsonschema
import requests

from tests.support.lab import wait_for


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def _closed(schema):
    """Forbid keys that the schema does not name, so that an undocumented one fails too."""
    if isinstance(schema, list):
        return list(map(_closed, schema))
    if not isinstance(schema, dict):
        return schema
    closed = {"additionalProperties": False} if schema.get("type") == "object" and "properties" in schema else {}
    return closed | {key: _closed(value) for key, value in schema.items()}


class Dashboard:
    def __init__(self, command, *options, **variables):
        """`variables` are the server's own, which no trial may get."""
        own, command.environment = command.environment, command.environment | variables
        self.process = command.start("ui", "--port", 0, *options, stderr=subprocess.PIPE)
        command.environment = own
        self.printed = self.process.stdout.readline().strip()
        assert "?token=" in self.printed, self.process.stderr.read()
        self.url, self.token = self.printed.split("?token=")
        self.session = requests.Session()
        self.session.trust_env = False
        self.session.headers["Authorization"] = f"Bearer {self.token}"
        self.answered = set()

    @functools.cached_property
    def document(self):
        return _closed(self.session.get(f"{self.url}api/v1/openapi.json").json())

    def check(self, method, path, status, media_type, content):
        """Hold an answer against what the document says of it, and return it as JSON if that is what it is."""
        (template,) = (each for each in self.document["paths"] if re.fullmatch(re.sub(r"{\w+}", "[^/]+", each), path))
        responses = self.document["paths"][template][method.lower()]["responses"]
        described = (responses.get(str(status)) or responses[f"{status // 100}XX"])["content"]
        self.answered.add((method.lower(), template, status))
        if "application/json" not in described:
            assert {media_type.partition(";")[0], f"{media_type.partition('/')[0]}/*"} & described.keys()
            return content
        answer = json.loads(content, parse_constant=_refuse_constant)
        schema = described["application/json"]["schema"] | {"components": self.document["components"]}
        jsonschema.Draft202012Validator(schema).validate(answer)
        return answer

    def call(self, method, path, body=None, expect=200, **params):
        response = self.session.request(method, f"{self.url}api/v1{path}", params=params, json=body)
        assert response.status_code in (expect if isinstance(expect, tuple) else [expect]), (
            response.url,
            response.text,
        )
        media_type = response.headers["Content-Type"]
        return self.check(method, f"/api/v1{path}", response.status_code, media_type, response.content)

    def get(self, path, **params):
        return self.call("GET", path, **params)

    def post(self, path, body=None, expect=200):
        return self.call("POST", path, body, expect)

    def wait_until(self, experiment_id, state):
        wait_for(lambda: self.get(f"/experiments/{experiment_id}")["state"] in (state, "ERROR"))
        assert self.get(f"/experiments/{experiment_id}")["state"] == state

    def close(self):
        """Stop it as Ctrl-C does. It has to leave quietly, and to have logged no error."""
        if self.process.stderr.closed:
            return
        self.session.close()
        self.process.send_signal(signal.SIGINT)
        errors = self.process.communicate()[1]
        assert (self.process.returncode, "Traceback" in errors) == (0, False), errors

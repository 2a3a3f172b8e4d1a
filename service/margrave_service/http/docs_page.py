"""The /docs page: each model's features and a form that posts its example. It loads no external resources."""

import json
import shlex
from importlib.resources import files

from margrave_service.http.openapi import (
    ERROR_DESCRIPTIONS,
    MAX_DOCUMENTED_FEATURES,
    build_openapi_document,
    get_url_prefix,
)
from margrave_service.inference.loaded_model import LoadedModel
from margrave_service.inference.registry import ModelRegistry

CONTENT_SECURITY_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src 'self'"
)


def format_curl_command(loaded_model: LoadedModel, url: str, requires_key: bool) -> str:
    auth_option = ' -H "Authorization: Bearer $MARGRAVE_API_KEY"' if requires_key else ""
    body = json.dumps({"instances": [loaded_model.public_schema.example]})
    return f"curl {shlex.quote(url)}{auth_option} -H 'Content-Type: application/json' -d {shlex.quote(body)}"


def _format_example_request(loaded_model: LoadedModel) -> str:
    """Format the example request as JSON with one feature per line."""
    row = loaded_model.public_schema.example
    if not isinstance(row, dict):
        return json.dumps({"instances": [row]})
    fields = ",\n".join(
        f"  {json.dumps({name: value}, ensure_ascii=False)[1:-1]}" for name, value in row.items()
    )
    return f'{{"instances": [{{\n{fields}\n}}]}}'


def render_docs_page(registry: ModelRegistry, base_url: str, requires_key: bool) -> str:
    from jinja2 import Template  # Imported lazily: most servers never render the page.

    template = Template(files(__package__).joinpath("docs.html").read_text(encoding="utf-8"), autoescape=True)
    return template.render(
        models={
            get_url_prefix(loaded_model, registry): loaded_model for loaded_model in registry.models.values()
        },
        paths=build_openapi_document(registry, requires_key)["paths"],
        format_curl=lambda loaded_model, prefix: format_curl_command(
            loaded_model, f"{base_url}{prefix}/predict", requires_key
        ),
        format_example=_format_example_request,
        errors=ERROR_DESCRIPTIONS,
        max_fields=MAX_DOCUMENTED_FEATURES,
    )

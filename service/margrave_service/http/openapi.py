"""Generate the OpenAPI document for the loaded models."""

from importlib.metadata import version
from typing import Any
from urllib.parse import quote

from margrave.encoding import Feature
from margrave_service.inference.loaded_model import LoadedModel
from margrave_service.inference.registry import ModelRegistry
from margrave_service.protocols.open_inference import OUTPUT_ALIASES, build_example_request
from margrave_service.protocols.tensors import DATATYPES

Schema = dict[str, Any]

MAX_DOCUMENTED_FEATURES = 1000
STRING, NUMBER, BOOLEAN = {"type": "string"}, {"type": "number"}, {"type": "boolean"}
COUNT = {"type": "integer", "minimum": 0}
ERROR_DESCRIPTIONS = {
    "400": "The body is not valid JSON",
    "401": "The API key is missing or invalid",
    "404": "Model not found",
    "408": "Reading the body timed out",
    "413": "The request is too large",
    "422": "The request has an unknown option, or does not match the model's schema",
    "503": "Overloaded or not ready; see Retry-After",
}
GET_ROUTE_SUMMARIES = {
    "/healthz": "Whether the process is alive",
    "/readyz": "Whether the models are loaded and the server is not shutting down",
    "/models": "The models being served",
    "/v1/models": "KServe v1: the names of the models",
    "/v2": "Open Inference Protocol: server metadata",
    "/v2/health/live": "Open Inference Protocol: liveness",
    "/v2/health/ready": "Open Inference Protocol: readiness",
}


def get_url_prefix(loaded_model: LoadedModel, registry: ModelRegistry) -> str:
    """Return the prefix of the model's routes, which is empty if there is only one model file."""
    return "" if len(registry.files) == 1 else f"/models/{quote(loaded_model.name)}"


def build_openapi_document(registry: ModelRegistry, requires_key: bool) -> Schema:
    paths = {path: _build_get_path_item(summary) for path, summary in GET_ROUTE_SUMMARIES.items()}
    paths["/metrics"] = _build_get_path_item("Prometheus metrics", "text/plain", STRING)
    for loaded_model in registry.models.values():
        prefix = get_url_prefix(loaded_model, registry)
        v1_path, v2_path = (f"/{protocol}/models/{quote(loaded_model.name)}" for protocol in ("v1", "v2"))
        if loaded_model.can_explain:
            paths[f"{prefix}/explain"] = _build_explain_path_item(
                loaded_model, "Each feature's contribution to each decision", {}
            )
            paths[f"{v1_path}:explain"] = _build_explain_path_item(
                loaded_model, "KServe v1: explain", _build_predictions_property(loaded_model), is_kserve=True
            )
        paths |= {
            f"{prefix}/predict": _build_predict_path_item(loaded_model, "Predict each row"),
            v1_path: _build_get_path_item("KServe v1: model readiness"),
            f"{v1_path}:predict": _build_predict_path_item(
                loaded_model, "KServe v1: predict", is_kserve=True
            ),
            f"{prefix}/decision": _build_decision_path_item(loaded_model),
            f"{prefix}/model": _build_get_path_item(
                "The model's version, classes and features, and an example row"
            ),
            v2_path: _build_get_path_item("Open Inference Protocol: model metadata"),
            f"{v2_path}/ready": _build_get_path_item("Open Inference Protocol: model readiness"),
            f"{v2_path}/infer": _build_infer_path_item(loaded_model),
        }
    components = {"schemas": {"Error": _build_object_schema({"error": STRING})}}
    document: Schema = {"openapi": "3.1.0", "info": {"title": "Margrave", "version": version("margrave")}}
    document["servers"] = [{"url": "."}]  # Relative, to support any mount path.
    if requires_key:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document | {"paths": paths, "components": components, "security": [{"key": []}] * requires_key}


def _build_predict_path_item(loaded_model: LoadedModel, summary: str, is_kserve: bool = False) -> Schema:
    options: Schema = {"probabilities": BOOLEAN | {"const": False}}
    optional_fields = {}
    if "probabilities" in loaded_model.outputs:
        options = {"probabilities": BOOLEAN}
        optional_fields = {
            "classes": _build_array_schema(_build_label_schema(loaded_model)),
            "probabilities": _build_array_schema(_build_array_schema(NUMBER)),
        }
    return _build_instances_path_item(
        loaded_model, summary, options, _build_predictions_property(loaded_model), optional_fields, is_kserve
    )


def _build_decision_path_item(loaded_model: LoadedModel) -> Schema:
    required_fields = {"decisions": _build_array_schema({"anyOf": [NUMBER, _build_array_schema(NUMBER)]})}
    optional_fields = (
        {
            "classes": _build_array_schema(_build_label_schema(loaded_model)),
            "pairs": _build_array_schema(_build_array_schema({})),
        }
        if loaded_model.model.classes
        else {}
    )
    return _build_instances_path_item(
        loaded_model, "Decision values of each row", {"pairwise": BOOLEAN}, required_fields, optional_fields
    )


def _build_explain_path_item(
    loaded_model: LoadedModel, summary: str, required_fields: Schema, is_kserve: bool = False
) -> Schema:
    number_map = {"type": "object", "additionalProperties": NUMBER}
    explanation = _build_object_schema(
        {"prediction": _build_label_schema(loaded_model), "base": NUMBER, "contributions": number_map},
        {
            "runner_up": _build_label_schema(loaded_model),
            "words": {"type": "object", "additionalProperties": number_map},
        },
    )
    options = {"top": {"type": "integer", "minimum": 1, "maximum": 2**31}}
    required_fields = required_fields | {"explanations": _build_array_schema(explanation)}
    return _build_instances_path_item(
        loaded_model, summary, options, required_fields, {"notes": _build_array_schema(STRING)}, is_kserve
    )


def _build_instances_path_item(
    loaded_model: LoadedModel,
    summary: str,
    options: Schema,
    required_fields: Schema,
    optional_fields: Schema,
    is_kserve: bool = False,
) -> Schema:
    """Describe a route that takes `instances` and `options`. The `*_fields` belong to its response."""
    request = _build_object_schema(
        {"instances": _build_array_schema(_build_row_schema(loaded_model))}, options
    ) | {"additionalProperties": is_kserve}
    response = _build_object_schema(
        required_fields | {"model": STRING, "version": STRING},
        optional_fields | {"warnings": _build_array_schema(STRING)},
    )
    return _build_post_path_item(
        summary, request, {"instances": [loaded_model.public_schema.example]}, response
    )


def _build_infer_path_item(loaded_model: LoadedModel) -> Schema:
    tensor = {"name": STRING, "shape": _build_array_schema(COUNT), "datatype": {"enum": DATATYPES}}
    element = {"type": ["number", "boolean", "string", "null"]}
    inputs = _build_array_schema(
        _build_object_schema(
            tensor | {"data": _build_array_schema({"anyOf": [element, _build_array_schema(element)]})}
        )
    )
    output_names = [
        *loaded_model.sample_outputs,
        *(alias for alias, name in OUTPUT_ALIASES.items() if name in loaded_model.sample_outputs),
    ]
    request = _build_object_schema(
        {"inputs": inputs},
        {
            "id": STRING,
            "outputs": _build_array_schema(_build_object_schema({"name": {"enum": output_names}})),
        },
    )
    outputs = _build_array_schema(_build_object_schema(tensor | {"data": _build_array_schema(element)}))
    response = _build_object_schema(
        {"model_name": STRING, "model_version": STRING, "outputs": outputs}, {"id": STRING}
    )
    example = (
        build_example_request(loaded_model)
        if len(loaded_model.public_schema.features) <= MAX_DOCUMENTED_FEATURES
        else None
    )
    return _build_post_path_item("Open Inference Protocol: infer", request, example, response)


def _build_row_schema(loaded_model: LoadedModel) -> Schema:
    encoder = loaded_model.model.encoder
    feature_count = len(encoder.features)
    array_schema = _build_array_schema({}, feature_count)
    alternatives = [array_schema]
    if feature_count <= MAX_DOCUMENTED_FEATURES:
        fields = {
            feature.name: _build_feature_schema(feature) for feature in loaded_model.public_schema.features
        }
        array_schema["prefixItems"] = [schema | {"title": name} for name, schema in fields.items()]
        alternatives.insert(0, _build_object_schema(fields))
    elif encoder.named:
        alternatives.insert(
            0, {"type": "object", "description": "One field for each of the features in /model"}
        )
    if encoder.sparse:
        indices = _build_array_schema({"type": "integer", "minimum": encoder.index_base})
        alternatives.append(_build_object_schema({"indices": indices, "values": _build_array_schema(NUMBER)}))
    return {"anyOf": alternatives}


def _build_feature_schema(feature: Feature) -> Schema:
    if feature.type == "category":
        return {"type": ["string", "number", "null"], "examples": feature.categories}
    if feature.type == "date":
        return {"type": ["string", "null"], "description": "A date or time in ISO 8601"}
    if feature.type == "vector":
        return _build_array_schema(NUMBER, feature.size) | {"type": ["array", "null"]}
    return {"type": ["string" if feature.type == "text" else feature.type, "null"]}


def _build_predictions_property(loaded_model: LoadedModel) -> Schema:
    return {"predictions": _build_array_schema(_build_label_schema(loaded_model))}


def _build_label_schema(loaded_model: LoadedModel) -> Schema:
    if loaded_model.model.task == "regress":
        return NUMBER
    return {"enum": loaded_model.model.classes or (-1, 1)}


def _build_array_schema(items: Schema, size: int = 0) -> Schema:
    return {"type": "array", "items": items} | ({"minItems": size, "maxItems": size} if size else {})


def _build_object_schema(required: Schema, optional: Schema | None = None) -> Schema:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


def _build_responses(media_type: str, schema: Schema, statuses: list[str]) -> Schema:
    error = {"application/json": {"schema": {"$ref": "#/components/schemas/Error"}}}
    return {"200": {"description": "Success", "content": {media_type: {"schema": schema}}}} | {
        status: {"description": ERROR_DESCRIPTIONS[status], "content": error} for status in statuses
    }


def _build_get_path_item(
    summary: str, media_type: str = "application/json", schema: Schema | None = None
) -> Schema:
    responses = _build_responses(media_type, schema or {"type": "object"}, ["401", "404", "503"])
    return {"get": {"summary": summary, "responses": responses}}


def _build_post_path_item(summary: str, request: Schema, example: Schema | None, response: Schema) -> Schema:
    content = {"schema": request} | ({"example": example} if example else {})
    return {
        "post": {
            "summary": summary,
            "requestBody": {"required": True, "content": {"application/json": content}},
            "responses": _build_responses("application/json", response, list(ERROR_DESCRIPTIONS)),
        }
    }

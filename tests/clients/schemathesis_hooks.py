"""Steers generated bodies to real objects, and away from what would end the run itself."""

import schemathesis


@schemathesis.hook
def after_load_schema(context, schema):
    # kubectl cannot apply anything if one part of the document is not OpenAPI 3.0.
    schema.validate()


@schemathesis.hook
def before_call(context, case, kwargs):
    body = case.body
    if not isinstance(body, dict):
        return
    if case.method == "PUT" and isinstance(body.get("metadata"), dict):
        body["metadata"]["name"] = case.path_parameters.get("name")
    if case.path.endswith("/leases") and isinstance(body.get("spec"), dict):
        body["spec"]["conversation"] = "one"
    # This would revoke the run's own token.
    if case.path.endswith("/tokens/revoke") and body.get("principal") == "operator":
        body["principal"] = "connector:other"
    # This could prune or replace the Runtime, and the conversation that the run works in.
    if case.path.endswith("/apply") and body.get("dryRun", False) is False:
        body["dryRun"] = True
    # Any other path would be written outside the test's folder.
    if isinstance(body.get("repository"), str):
        body["repository"] = "~/repository"

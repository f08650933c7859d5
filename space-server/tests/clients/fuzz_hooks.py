"""Keeps Schemathesis on this host, and gives its requests a sandbox to find."""

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict):
        # Any other text could be taken for an image, and looked for in a registry.
        for field, name in [("source", "base"), ("image", "no-such-template")]:
            if isinstance(case.body.get(field), str):
                case.body[field] = name
        # The sandbox has to last.
        if case.method == "PATCH":
            for field in ["lifetime", "idle"]:
                case.body.pop(field, None)
    if "sandbox" in (case.path_parameters or {}):
        if case.operation.label == "DELETE /v1/sandboxes/{sandbox}":
            case.path_parameters["sandbox"] = f"not-{case.path_parameters['sandbox']}"
        elif str(case.path_parameters["sandbox"]).isalnum():
            case.path_parameters["sandbox"] = "box"

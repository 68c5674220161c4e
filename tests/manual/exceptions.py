"""The examples that test_examples.py does not run. Any other that it cannot run fails there."""

# (page, heading): the test that reads the examples under that heading from the page, and runs them.
COVERED = {
    ("docs/fleets.md", "Two engines behind a router"): (
        "tests/fleet/test_router.py::test_the_manuals_request_is_answered_by_both_recipes"
    ),
    ("docs/reference/disaggregation.md", "Recipe"): (
        "tests/fleet/test_distserve.py::test_the_manuals_script"
    ),
    ("docs/reference/dynamo.md", "Two workers on one machine"): (
        "tests/dynamo/test_workers.py::test_the_manuals_request"
    ),
    ("docs/reference/grpc.md", "Recipe"): (
        "tests/grpc_api/test_generate.py::test_the_manuals_program"
    ),
}

# (page, heading): the file that its Python is quoted from.
EXCERPTS = {
    ("docs/internals/adding-a-model.md", "1. Read the config"): (
        "src/saltern/models/families/qwen3.py"
    ),
}

# (page, heading): why its Python is only compiled.
NOT_RUN = {
    ("docs/clients.md", "APIClient"): "LMDeploy is not a test dependency",
}

# Programs that are not the project's, and that the tests do not install or must not start.
# Of their commands, only the shell's syntax is checked.
OTHER_PROGRAMS = {".", "claude", "docker", "grpcurl", "guidellm", "kubectl", "lm-eval"}

# Flags that the prose names, and that belong to other programs.
OTHER_FLAGS = {
    "--build-arg",  # docker
    "--local-dir",  # hf
    "--migration-limit",  # Dynamo's frontend
}

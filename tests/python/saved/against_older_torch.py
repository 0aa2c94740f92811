"""What saved_files.py wrote on an older PyTorch opens here. `make test-oldest-torch` runs this."""

import os
from pathlib import Path

import pytest
import test_saved_files as saved


@pytest.mark.parametrize(
    "check",
    [
        saved.test_state_dicts_load,
        saved.test_whole_models_load,
        saved.test_scripted_and_traced_programs_load,
        saved.test_pickled_functions_and_reports_load,
        saved.test_a_restricted_load_knows_an_allowed_layer_by_its_old_path,
    ],
)
def test_it_opens_and_computes_what_it_did(check):
    check(Path(os.environ["SAVED_FILES"]))

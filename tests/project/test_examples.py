import os
import re
import subprocess
import sys
from contextlib import ExitStack

import pytest
from paths import ROOT
from serving import launched

EXPECTED = {
    "classify.py": r"positive \(\d+%\): I loved.*\nnegative \(\d+%\): A terrible",
    "extract.py": r"Order\(item='.*lamps?', quantity=12, colour='blue'\)",
    # " row" is one token. After a quotation mark it is another, which the processor lets through.
    "processor.py": r"Without: ' boat, row your boat.*\nWith: (?!' boat,|.* row your boat)",
    "retrieve.py": r"From museum.txt, with a score of (0.9\d|1.00):\n.*Monday",
}
SERVED = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)


@pytest.mark.real_model
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_does_what_it_says(path):
    command, variables = [sys.executable, path], os.environ | {"LANGSMITH_TRACING": "false"}
    with ExitStack() as stack:
        if "headstart serve" in path.read_text():
            server = stack.enter_context(launched(*SERVED, "--port=0"))
            command.append(f"--url={server.url}/v1")
        printed = subprocess.check_output(command, text=True, env=variables)
    assert re.match(EXPECTED[path.name], printed), printed

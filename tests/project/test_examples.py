import re
import subprocess
import sys

import pytest
from paths import ROOT

EXPECTED = {
    "classify.py": r"positive \(\d+%\): I loved.*\nnegative \(\d+%\): A terrible",
    "extract.py": r"Order\(item='.*lamps?', quantity=12, colour='blue'\)",
    # " row" is one token. After a quotation mark it is another, which the processor lets through.
    "processor.py": r"Without: ' boat, row your boat.*\nWith: (?!' boat,|.* row your boat)",
    "retrieve.py": r"From museum.txt, with a score of (0.9\d|1.00):\n.*Monday",
}


@pytest.mark.real_model
@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_does_what_it_says(path, request):
    command = [sys.executable, path]
    if "headstart serve" in path.read_text():
        command.append(f"--url={request.getfixturevalue('three_real_models').url}/v1")
    printed = subprocess.check_output(command, text=True)
    assert re.match(EXPECTED[path.name], printed), printed

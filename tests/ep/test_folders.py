import re
from pathlib import Path

from ort_triton import ep


def test_each_folder_is_on_the_map_and_imports_only_those_above_it():
    root = Path(ep.__file__).parent
    order = re.findall(r"^(\w+)  +", ep.__doc__, re.MULTILINE)
    assert sorted(order) == sorted(path.parent.name for path in root.glob("*/__init__.py"))
    for rank, folder in enumerate(order):
        for path in (root / folder).glob("*.py"):
            imported = set(re.findall(r"^ *from \.\.(\w+)", path.read_text(), re.MULTILINE))
            assert imported <= set(order[:rank]), path

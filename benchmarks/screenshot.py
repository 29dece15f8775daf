"""Pictures of a report for the docs: its top, and its learning curves. It needs chromium and chromedriver.

python benchmarks/screenshot.py runs/demo docs/images/demo   # writes demo-verdict.png and demo-learning.png
"""

import argparse
from pathlib import Path

from browser import chromium

import solorl

PARTS = {"verdict": ("header", "#verdict"), "learning": ("#learning .legend, #learning figure", "#learning")}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, help="a run or an experiment; its report.html is written again")
    parser.add_argument("stem", type=Path, help="the start of the pictures' paths")
    parser.add_argument("--scale", type=float, default=1.5, help="pixels of the picture to one of the page")
    arguments = parser.parse_args()
    page = solorl.report(arguments.folder)
    arguments.stem.parent.mkdir(parents=True, exist_ok=True)
    with chromium() as browser:
        browser.open(page, width=1140, scale=arguments.scale)
        for name, (first, last) in PARTS.items():
            picture = Path(f"{arguments.stem}-{name}.png")
            picture.write_bytes(browser.screenshot(first, last, padding=10))
            print(picture)

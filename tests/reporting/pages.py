"""Reading a report without a browser."""

import json
import re
from html.parser import HTMLParser

import solorl

HOSTILE = "</script><script>document.title='run'</script><img src=x onerror=alert(1)><!--{{ 7*7 }}"


class Page(HTMLParser):
    """Writes a folder's report, and holds its tags, its visible text and the viewer's data."""

    def __init__(self, folder):
        super().__init__()
        self.source = solorl.report(folder).read_text()
        self.tags, self._texts = [], []
        self.feed(self.source)
        self.text = " ".join("".join(self._texts).split())
        self.data = json.loads(re.search(r'id="data">(.*?)</script>', self.source)[1])

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        if self.cdata_elem is None:
            self._texts.append(data)

    def sections(self):
        return [attributes["id"] for tag, attributes in self.tags if tag == "section"]

    def lines(self, chart):
        """The points of each line of a chart, by the line's name."""
        svg = self.source.partition(f'aria-label="{chart}"')[2].partition("</svg>")[0]
        found = re.findall(r'<title>(.*?)</title>\s*<polyline points="(.*?)"', svg)
        return {name: [tuple(map(float, point.split(","))) for point in points.split()] for name, points in found}

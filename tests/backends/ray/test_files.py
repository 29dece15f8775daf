from solorl.backends.ray import files


def test_a_folder_arrives_whole_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 4)
    contents = {"empty": b"", "even": b"12345678", "inner/odd": b"123456789"}
    here, there = tmp_path / "here", tmp_path / "there"
    (here / "inner").mkdir(parents=True)
    there.mkdir()
    (there / "even").write_bytes(b"left by an earlier try")
    for name, data in contents.items():
        (here / name).write_bytes(data)
    for piece in files.pieces(here, here.rglob("*")):
        assert len(piece.read(here)) <= 4
        piece.write(there, piece.read(here))
    assert {name: (there / name).read_bytes() for name in contents} == contents

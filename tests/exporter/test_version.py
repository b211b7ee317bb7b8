from small_job import run


def test_version_is_that_of_the_installed_package(tmp_path, monkeypatch):
    (tmp_path / "sparsegate-7.8.9.dist-info").mkdir()
    (tmp_path / "sparsegate-7.8.9.dist-info/METADATA").write_text("Name: sparsegate\nVersion: 7.8.9\n")
    monkeypatch.syspath_prepend(tmp_path)
    ran = run("--version")
    assert (ran.code, ran.text) == (0, "sparsegate 7.8.9")

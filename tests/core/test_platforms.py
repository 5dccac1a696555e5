def test_on_windows_the_import_names_the_platform_and_the_way_out(cli):
    program = """
import sys
sys.platform = "win32"
sys.modules["fcntl"] = None
try:
    import waypost
except ImportError as error:
    print(error)
"""
    told = cli.python(program).stdout
    assert "does not run on Windows" in told and "WSL" in told

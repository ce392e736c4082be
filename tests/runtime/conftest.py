import functools
import inspect
import shutil

import pytest


@pytest.fixture(scope="session")
def fake_libraries(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("gcc is not installed")
    for module, extra in (("cuda.bindings.driver", "cuda-run"), ("rocm.bindings.hip", "rocm-run")):
        pytest.importorskip(module, reason=f"needs the extra {extra}: pip install '.[{extra}]'")
    from tests.runtime.fake_driver import libraries

    return libraries.build(tmp_path_factory.mktemp("drivers"))


@pytest.fixture(params=["cuda:sm_80", "rocm:gfx90a"])
def gpu(request, fake_libraries):
    """A test that takes this runs in a child process, where it is a `FakeDriver` for each vendor in turn."""
    return fake_libraries, request.param


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = list(inspect.signature(pyfuncitem.obj).parameters)
    if "gpu" not in names:
        return None
    from tests.runtime.fake_driver import libraries

    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    seconds = 900 if pyfuncitem.get_closest_marker("slow") else 60
    libraries.run_in_child(*arguments.pop("gpu"), functools.partial(pyfuncitem.obj, **arguments), seconds)
    return True

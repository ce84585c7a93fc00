import gc
import signal
import sys
import threading
from contextlib import closing
from importlib import import_module
from typing import Annotated

from typer import Option

from headstart.cli import options


@options.with_settings()
def serve(
    model: options.Model,
    host: Annotated[str, Option(envvar="HEADSTART_HOST", help="Where to listen.")] = "127.0.0.1",
    port: Annotated[
        int, Option(envvar="HEADSTART_PORT", min=0, max=65535, help="0 takes any free port.")
    ] = 8080,
    plugin: Annotated[
        list[str] | None,
        Option(
            metavar="MODULE:OBJECT", help="A logits processor for requests to name. Repeatable."
        ),
    ] = None,
    *,
    settings: options.Values,
) -> None:
    """Serve a model over the OpenAI API."""
    from headstart.server.listener import listen
    from headstart.server.plugins import load_plugins

    # For while the model loads, and for when uvicorn raises the signal again after a clean stop.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: sys.exit(0))
    # The engine needs the GIL between steps, and the default wait for it is a whole decode step.
    sys.setswitchinterval(0.0002)
    gc.disable()  # starting up makes many objects and little garbage
    with listen(host, port) as listener:
        from headstart.engine.runner import Runner
        from headstart.server.served import Served
        from headstart.settings import Settings

        plugins = load_plugins(plugin or ())
        # Packing the weights releases the GIL, so the web framework can be imported meanwhile.
        importer = threading.Thread(target=import_module, args=["headstart.server.app"])
        importer.start()
        with closing(Runner(model, Settings.resolve(**settings))) as runner:
            importer.join()
            from headstart.server import app

            gc.freeze()  # or a full collection would walk every imported module in mid-stream
            gc.enable()
            app.serve(Served(runner, model, plugins), listener)

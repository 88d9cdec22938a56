"""The life of the serving process: open the providers, serve, clean up."""

import faulthandler
import gc
import logging
import signal

from vkfuse_daemon.loop.server import Server
from vkfuse_daemon.plugins.opening import open_providers
from vkfuse_daemon.process.control import DRAIN_S, READY, REFUSED, Handover
from vkfuse_plan.errors import Error
from vkfuse_providers.spec import DeviceLost, Unavailable

log = logging.getLogger("vkfuse")


def _serve(handover: Handover) -> None:
    providers = open_providers(handover.settings)
    served = f"{providers.main.name} on {providers.main.device}"
    if handover.served not in (None, served):
        raise Unavailable(f"the daemon served {handover.served}, and would now serve {served}: {providers.reason}")
    server = Server(handover, providers)
    signal.signal(signal.SIGTERM, lambda *_: server.stop())
    gc.freeze()
    log.info("serving %s in %s: %s", served, handover.settings.runtime_dir, providers.reason)
    if providers.verifies:
        log.info("every group will be verified against cpu, which is slow")
    handover.say(READY, served)
    is_finished = server.run()
    server.close()
    if not is_finished:  # closing a provider would wait for that work
        log.warning("stopping with work unfinished after %g s", DRAIN_S)
        return
    log.info("stopping")
    for provider in reversed(providers.all):
        provider.close()


def serve(handover: Handover) -> int:
    """The exit status. After a fault nothing is closed: a lost device might hang, and the clients are waiting."""
    faulthandler.enable()
    try:
        _serve(handover)
    except (Error, Unavailable, DeviceLost) as error:
        handover.say(REFUSED, str(error))
        return 1
    return 0

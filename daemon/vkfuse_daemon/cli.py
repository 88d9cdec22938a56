"""The `vkfuse` command. `serve` stays in this process as the supervisor, so each command imports what it needs."""

import importlib.util
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from vkfuse_plan.errors import DaemonLost, Error
from vkfuse_plan.limits import MAX_CLIENTS
from vkfuse_settings import load_settings
from vkfuse_settings.settings import named_settings

app = typer.Typer(
    help="Many Python processes share one GPU.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
service = typer.Typer(help="Run the daemon under systemd.", no_args_is_help=True)
app.add_typer(service, name="service")
providers = typer.Typer()
app.add_typer(providers, name="providers")

# Settings are read as text: a Path would turn "" into "." and "./none" into "none".
Config = Annotated[str | None, typer.Option(metavar="PATH", help="A TOML file of settings.")]
DeviceFlag = Annotated[str | None, typer.Option(help="auto, or a Vulkan device's index or part of its name.")]
Group = Annotated[str | None, typer.Option(help="The group whose users share the daemon.")]
ProviderFlag = Annotated[str | None, typer.Option(help="auto, kompute, vulkan, cpu, or an installed plugin.")]
RuntimeDirFlag = Annotated[str | None, typer.Option(metavar="PATH", help="Where the daemon's sockets are.")]


@app.command()
def serve(
    provider: ProviderFlag = None,
    device: DeviceFlag = None,
    runtime_dir: RuntimeDirFlag = None,
    state_dir: Annotated[str | None, typer.Option(metavar="PATH", help="Where lasting state is kept.")] = None,
    cache_dir: Annotated[str | None, typer.Option(metavar="PATH", help="Where compiled kernels are kept.")] = None,
    memory_limit: Annotated[str | None, typer.Option(help="The most device memory to take, such as 512MiB.")] = None,
    host_memory_limit: Annotated[str | None, typer.Option(help="The most host memory for spilled arrays.")] = None,
    client_memory_limit: Annotated[str | None, typer.Option(help="The most that one client's arrays may take.")] = None,
    device_limits: Annotated[str | None, typer.Option(help="Lower the device's limits, as name=size,...")] = None,
    disabled_features: Annotated[str | None, typer.Option(help="Device features to do without, as name,...")] = None,
    selection: Annotated[
        str | None, typer.Option(help="auto, estimate, idle or profile: how kernels' variants are chosen.")
    ] = None,
    variants: Annotated[str | None, typer.Option(help="Variants to force, as family=name,...")] = None,
    workgroup_size: Annotated[str | None, typer.Option(help="Threads in a workgroup, from 64 to 1024.")] = None,
    dump_shaders: Annotated[str | None, typer.Option(metavar="PATH", help="Write GLSL and SPIR-V here.")] = None,
    glslang: Annotated[str | None, typer.Option(metavar="PATH", help="Use this one, and not the newest.")] = None,
    idle_timeout_s: Annotated[str | None, typer.Option(help="Exit after this many seconds without clients.")] = None,
    silence_timeout_s: Annotated[str | None, typer.Option(help="Restart after a hang of this many seconds.")] = None,
    group: Group = None,
    metrics_port: Annotated[
        str | None, typer.Option(help="Serve Prometheus metrics on this port of 127.0.0.1.")
    ] = None,
    verify: Annotated[bool | None, typer.Option(help="Check every group against the CPU provider. Slow.")] = None,
    config: Config = None,
) -> None:
    """Run the daemon in the foreground."""
    flags = dict(locals())
    from vkfuse_daemon.supervisor import inheritance, restarts

    inheritance.start_afresh()
    restarts.supervise(named_settings(flags))


@app.command()
def status(
    runtime_dir: RuntimeDirFlag = None,
    group: Group = None,
    config: Config = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the running daemon's figures. Exits with 1 if none runs."""
    settings = load_settings(locals())
    from vkfuse._client.greeting import ask_daemon

    stats = ask_daemon(settings)
    if stats is None:
        raise DaemonLost(f"no daemon is running in {settings.runtime_dir}")
    if as_json:
        print(json.dumps(stats))
        return
    for name, value in stats.items():
        shown = ", ".join(f"{key}: {count}" for key, count in value.items()) if isinstance(value, dict) else value
        print(f"{name:<20}{'none' if shown == '' else shown}")


@app.command()
def stop(runtime_dir: RuntimeDirFlag = None, group: Group = None, config: Config = None) -> None:
    """Stop the daemon, once it has finished the work it accepted."""
    settings = load_settings(locals())
    from vkfuse._client.greeting import ask_daemon

    stats = ask_daemon(settings, to_stop=True)
    print(f"no daemon is running in {settings.runtime_dir}" if stats is None else f"stopped daemon {stats['pid']}")


@app.command()
def top(
    interval_s: Annotated[float, typer.Option(min=0.01, max=3600, help="Seconds between two looks.")] = 1,
    once: Annotated[bool, typer.Option("--once", help="Print one screen, as when this is not a terminal.")] = False,
    runtime_dir: RuntimeDirFlag = None,
    group: Group = None,
    config: Config = None,
) -> None:
    """Show the daemon's clients, live."""
    settings = load_settings(locals())
    from vkfuse_daemon.commands import top_and_report

    top_and_report.top(settings, interval_s, once=once)


@app.command()
def report(
    trace: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a timeline that Perfetto opens.")] = None,
    runtime_dir: RuntimeDirFlag = None,
    group: Group = None,
    config: Config = None,
) -> None:
    """Show where the daemon's time and memory went, and what would help."""
    settings = load_settings(locals())
    from vkfuse_daemon.commands import top_and_report

    top_and_report.report(settings, trace)


@app.command()
def doctor(device: DeviceFlag = None, runtime_dir: RuntimeDirFlag = None, config: Config = None) -> None:
    """Check this machine, try each provider, and say what cures each fault. Exits with 1 if anything is broken."""
    from vkfuse_daemon.commands.doctor import examine

    examine.doctor({"device": device, "runtime_dir": runtime_dir, "config": config})


@app.command()
def install_glslang(
    channel: Annotated[str, typer.Option(help="A conda channel's name or address, such as a mirror.")] = "conda-forge",
) -> None:
    """Download a glslang that is new enough for tensor cores, unless there is one, and print its path."""
    from vkfuse_daemon.commands.downloads import glslang

    glslang.install(channel)


@app.command()
def demo(
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[IMAGE_OR_NPY]...", help="Pictures, or .npy arrays of them. By default, made-up ones."),
    ] = None,
    provider: Annotated[list[str] | None, typer.Option(help="Only this provider. May be repeated.")] = None,
) -> None:
    """Normalise images in several processes and run a PCA on each provider, timed and checked against NumPy."""
    from vkfuse_daemon.commands.demo import show

    show.demo(files or [], provider or [])


@app.command()
def bench(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="The model to serve.")],
    workers: Annotated[int, typer.Option(min=1, max=MAX_CLIENTS - 1, help="Processes that send requests.")] = 4,
    seconds: Annotated[float, typer.Option(min=0.01, help="How long to measure.")] = 5,
    dim: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N|LOW:HIGH", help="A length of the model's inputs, or its range. May be repeated."),
    ] = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE.npz", help="Real inputs by name. The others are made up.")
    ] = None,
    provider: ProviderFlag = None,
    device: DeviceFlag = None,
) -> None:
    """Serve an ONNX model from several processes, and show requests a second, latency and memory."""
    settings = load_settings({"provider": provider, "device": device})
    if importlib.util.find_spec("onnx") is None:
        raise Error("bench needs the package onnx: pip install 'vkfuse[onnx]'")
    from vkfuse_daemon.commands.bench import show

    show.bench(model, settings, workers=workers, seconds=seconds, dims=dim or [], inputs=inputs)


@service.command()
def install(
    system: Annotated[bool, typer.Option("--system/--user", help="For a group of users, or for this one.")] = False,
    group: Annotated[str | None, typer.Option(help="With --system, the group to serve. By default, vkfuse.")] = None,
    directory: Annotated[Path | None, typer.Option(help="Write them here, and not where systemd looks.")] = None,
    runtime_dir: RuntimeDirFlag = None,
    config: Config = None,
) -> None:
    """Write systemd's units for this installation, and say how to enable them."""
    from vkfuse_daemon.commands.service import install

    install({"runtime_dir": runtime_dir, "config": config}, directory, group, system=system)


@providers.callback(invoke_without_command=True)
def list_providers(context: typer.Context, device: DeviceFlag = None, config: Config = None) -> None:
    """List the installed plugins, what each supports, and why any does not load. Or write or test one."""
    if context.invoked_subcommand is None:
        from vkfuse_daemon.commands.authoring import listing

        listing.show(load_settings({"device": device, "config": config}))
    elif device or config:
        raise typer.BadParameter(f"options go after `{context.invoked_subcommand}`")


@providers.command("new")
def new_provider(
    name: Annotated[str, typer.Argument(help="What to call it, such as 'My Board'.")],
    directory: Annotated[Path | None, typer.Option(help="The package's folder. By default, ./vkfuse-NAME.")] = None,
) -> None:
    """Write a package with a working provider and its tests."""
    from vkfuse_daemon.commands.authoring import scaffold

    scaffold.new(name, directory)


@providers.command("test")
def test_provider(
    name: Annotated[str, typer.Argument(help="A plugin, its provider or its package.")],
    only: Annotated[list[str] | None, typer.Option(help="Only this entry point. May be repeated.")] = None,
    on: Annotated[
        list[str] | None, typer.Option(help="Try replacements only on this provider. May be repeated.")
    ] = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show every case, and why any was declined.")] = False,
    device: DeviceFlag = None,
    config: Config = None,
) -> None:
    """Run the conformance kit on a plugin. Exits with 1 if anything is wrong, or nothing ran."""
    from vkfuse_daemon.commands.authoring import testing

    testing.test(name, load_settings({"device": device, "config": config}), only or [], on or [], verbose=verbose)


def main() -> None:
    try:
        app(prog_name="vkfuse")
    except Error as error:
        sys.exit(f"vkfuse: {error}")

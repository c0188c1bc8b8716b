"""nexrun's own commands. The registry needs their names, and `status` must not pay for it."""

COMMANDS = {
    "serve": "serve.serve",
    "init": "init.init",
    "check": "check.check",
    "status": "status.status",
    "reload": "status.reload",
    "top": "top.top",
    "dashboard": "status.dashboard",
    "timer:list": "status.timer_list",
    "schedule:list": "listing.schedule_list",
    "schedule:history": "history.history",
    "schedule:logs": "history.logs",
    "schedule:why": "history.why",
    "schedule:run": "run.run",
    "schedule:backfill": "backfill.backfill",
    "schedule:pause": "controls.pause",
    "schedule:resume": "controls.resume",
    "schedule:kill": "controls.kill",
    "schedule:simulate": "simulate.simulate",
    "entry:add": "entries.add",
    "entry:list": "entries.entry_list",
    "entry:cancel": "entries.cancel",
    "systemd:unit": "systemd.systemd_unit",
}
"""Each name, with its place in nexrun.cli."""

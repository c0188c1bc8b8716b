"""nexrun's own commands. The registry needs their names, and `status` must not pay for it."""

COMMANDS = {
    "serve": "serve.serve",
    "init": "init.init",
    "check": "check.check",
    "status": "daemon.status",
    "reload": "daemon.reload",
    "top": "top.top",
    "dashboard": "daemon.dashboard",
    "timer:list": "daemon.timer_list",
    "schedule:list": "listing.schedule_list",
    "schedule:history": "history.history",
    "schedule:logs": "history.logs",
    "schedule:why": "history.why",
    "schedule:run": "run.run",
    "schedule:pause": "orders.pause",
    "schedule:resume": "orders.resume",
    "schedule:kill": "orders.kill",
    "schedule:simulate": "simulate.simulate",
    "systemd:unit": "unit.systemd_unit",
}
"""Each name, with its place in nexrun.cli."""

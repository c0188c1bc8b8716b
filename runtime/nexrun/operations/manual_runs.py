"""What a run by hand means for a pipeline."""

from nexrun.errors import NexrunError
from nexrun.ledger.models import EntryRef
from nexrun.tasks.entry import parse_key
from nexrun.tasks.spec import TaskSpec
from nexrun.text import join_words, quoted
from nexrun.triggers.times import moment_text
from nexrun.triggers.trigger import Follows, Untimed


def as_step(keys: dict[str, str], key: str | None) -> EntryRef:
    """`keys` are those of its steps for that time, with their zones. A lone one is implied."""
    if key is None and len(keys) > 1:
        some = join_words(map(quoted, sorted(keys)[:5]), "or")
        raise NexrunError(f"it has several runs for that time; choose one with --key, as {some}")
    key = next(iter(keys), "") if key is None else parse_key(key)
    return EntryRef.of_step(key, keys.get(key, ""))


def note_on_followers(spec: TaskSpec, slot: int, is_for: bool, now: float) -> str | None:
    """For a task that has followers: why they may not go on as its user expects."""
    trigger = spec.trigger.effective
    if isinstance(trigger, Untimed) and (is_for or not isinstance(spec.trigger, Follows)):
        return None
    if not is_for:
        return "its followers are not started, since that takes --for with the slot"
    if slot > now:
        return "its followers are not started, since that time is still to come"
    if trigger.after(slot - 1) == slot:
        return None
    near = filter(None, (trigger.latest(0, slot), trigger.after(slot)))
    slots = " and ".join(moment_text(one, spec.zone) for one in near)
    return (
        f"{moment_text(slot, spec.zone)} is none of its slots, so it mends none; near are {slots}"
    )

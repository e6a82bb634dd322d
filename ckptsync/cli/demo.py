from typing import TYPE_CHECKING

from ckptsync.cli.frame import command

if TYPE_CHECKING:
    from ckptsync.settings import Settings


@command()
def demo(settings: "Settings") -> None:
    """With no set-up: a toy run is synced, killed, wiped and resumed."""
    from ckptsync.cli.demo_script import play

    play()

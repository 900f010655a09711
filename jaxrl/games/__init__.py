"""Games for two players: their rules, searches, exact answers, players and matches."""

from collections.abc import Callable

from jaxrl.games.backgammon import Backgammon
from jaxrl.games.checkers import Checkers
from jaxrl.games.connect_four import ConnectFour
from jaxrl.games.contest import Contest
from jaxrl.games.kuhn import Kuhn
from jaxrl.games.leduc import Leduc
from jaxrl.games.tic_tac_toe import TicTacToe
from jaxrl.interface.game import Game

NAMES: dict[str, Callable[[], Game]] = {
    "tic-tac-toe": TicTacToe,
    "connect-four": ConnectFour,
    "checkers": Checkers,
    "backgammon": Backgammon,
    "kuhn": Kuhn,
    "leduc": Leduc,
}

__all__ = ["NAMES", "Backgammon", "Checkers", "ConnectFour", "Contest", "Kuhn", "Leduc", "TicTacToe"]

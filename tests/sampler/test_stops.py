from hypothesis import given
from hypothesis import strategies as st

from reasonjax.sampler.stops import ENDED, STOPPED, automaton


class Pieces:
    texts = ("a", "b", "ab", "aab", "é", "", "ba")
    words, end_ids = len(texts), (5,)

    def token_bytes(self):
        return [text.encode() for text in self.texts]


@given(
    st.lists(st.text("abé", min_size=1, max_size=4), min_size=1, max_size=3),
    st.lists(st.sampled_from([0, 1, 2, 3, 4, 6]), max_size=12),
)
def test_the_automaton_stops_when_the_text_first_holds_a_stop_string(stop, tokens):
    table, state, text = automaton(Pieces(), tuple(stop)), 0, ""
    assert (table[:, 5] == ENDED).all()
    for token in tokens:
        state, text = table[state, token], text + Pieces.texts[token]
        assert (state == STOPPED) == any(one in text for one in stop)
        if state == STOPPED:
            break

from hypothesis import given
from hypothesis import strategies as st

from ponder.models.tree import merge


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7), min_size=1, max_size=9))
def test_a_tree_spells_every_sequence_with_one_node_for_each_distinct_prefix(sequences):
    tree = merge(sequences)
    for sequence, path in zip(sequences, tree.paths, strict=True):
        assert [tree.tokens[node] for node in path] == sequence
        assert [tree.positions[node] for node in path] == list(range(len(sequence)))
    prefixes = {tuple(sequence[: end + 1]) for sequence in sequences for end in range(len(sequence))}
    assert len(tree.tokens) == len(prefixes) == sum(count for _, count in tree.runs)

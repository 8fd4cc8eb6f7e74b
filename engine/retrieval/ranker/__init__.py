"""The default retriever: candidate generation from item-item tables, and a learned ranker of the candidates.

Array shapes use U histories with N items in all, I catalogue items, F features, G feature groups,
H hidden units, and E training examples of M items each. docs/retrieval.md describes the method.
"""

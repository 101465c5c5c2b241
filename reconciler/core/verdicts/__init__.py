"""The verdicts. proofs.py has every ground for removing an allocation's entry; docs/removals.md explains them."""

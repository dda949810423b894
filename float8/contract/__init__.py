"""What every kernel must prove, and the planted bugs that show that the proofs can fail. See docs/contract.md."""

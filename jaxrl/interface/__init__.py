"""The agent–environment interface: the contract of each, and how they play episodes together."""

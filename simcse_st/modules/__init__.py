"""The `nn.Module` classes that models contain. Saved models store their import paths and attribute names."""

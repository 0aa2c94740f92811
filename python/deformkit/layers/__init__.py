"""The layers. Saved models name these modules, so a class that moves needs `_saved_names`."""

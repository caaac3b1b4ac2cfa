"""`vally migrate`: rewriting of specs that were written for older versions of Microsoft Vally."""

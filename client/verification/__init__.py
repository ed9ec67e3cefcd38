"""Compares a served model with the one it was built from, stage by stage.

The references share no code with `dalidet.pipelines`: a fault there must not be repeated here.
"""

"""Ops that only move data."""

from ...spec.traits import Traits

CONCAT = Traits("FusedConcat")
UPSAMPLE = Traits("FusedUpsample")

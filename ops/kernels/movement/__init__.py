"""Ops that only move data."""

"""Attacks, the judge that referees them, audits, and defences."""

"""Per-subject verification: score each row against the person or machine that it claims to be."""

from inlier.subjects.database import is_store
from inlier.subjects.enrollment import RelearnedWarning
from inlier.subjects.identification import Identification
from inlier.subjects.model import PerSubject
from inlier.subjects.records import Enrolment, Verdicts
from inlier.subjects.store import SubjectStore

__all__ = [
    "Enrolment",
    "Identification",
    "PerSubject",
    "RelearnedWarning",
    "SubjectStore",
    "Verdicts",
    "is_store",
]

"""Changing an archive. Each change is one transaction, so a kill leaves it as before or as after."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from histograph.cohort.labels import Case
from histograph.cohort.names import patient_in_name
from histograph.errors import InputError
from histograph.features.bag import Bag
from histograph.features.source import Source
from histograph.progress import log
from histograph.retrieval.items import LEVELS, Items, annotate, is_image, items_of
from histograph.retrieval.levels import Level, index_file
from histograph.retrieval.methods import DEFAULT
from histograph.retrieval.patients import ArchivePatients
from histograph.retrieval.store import Entry, Store, StoredCase, open_store
from histograph.slides.outlines import read_outlines
from histograph.storage import exclusive_folder, hash_file


class Editor:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._first_new = store.last_item() + 1
        self._removed: list[range] = []
        self._refit = False

    def add(self, bag: Bag, case: Case, annotations: Path | None = None) -> str:
        """Returns "added" or, for a file that is there already, what `revise` does."""
        if self.store.recipe is None:
            self.store.set_recipe(replace(bag.recipe, hardened_on=None))
        bag.recipe.require(self.store.recipe or bag.recipe, str(bag.source.path if bag.source else bag.path))
        fingerprint = bag.fingerprint
        if known := self.find(bag.id, bag.path, fingerprint, bag.source):
            return self.revise(known, bag.id, case, annotations)
        entry = Entry(
            bag.id,
            case.label,
            case.patient,
            case.other_columns,
            is_image(bag),
            fingerprint,
            bag.source,
            bag.bounds,
            duplicates=tuple(case.duplicates),
        )
        self._insert(entry, items_of(bag), annotations)
        return "added"

    def find(self, name: str, path: Path, fingerprint: str, source: Source | None) -> StoredCase | None:
        """The case with this content. Another file under the same id is refused, never replaced."""
        known = self.store.case_with(fingerprint)
        if known is None and self.store.case_called(name):
            raise InputError(
                path, f"the archive holds a different file called {name}", "Rename it, or `index remove` that one"
            )
        stored = known.entry.source if known else None
        if stored and source and (source.declared_mpp or source.mask_sha256) and not source.gives_same_tiles(stored):
            raise InputError(path, "is archived with another --slide-mpp or --mask", "`index remove` it first")
        return known

    def revise(
        self, known: StoredCase, name: str, case: Case, annotations: Path | None, path: Path | None = None
    ) -> str:
        """Take up a new label, patient, metadata, annotations or place. Returns "updated" or "unchanged"."""
        old = known.entry
        if name.casefold() != old.id.casefold():
            log.warning("%s is a copy of %s, which is archived already", name, old.id)
            patients = {*case.identity(name).patient_names} - {*old.identity.patient_names}
            if patients or {*case.duplicates} - {*old.duplicates}:  # it still links those to this case
                entry = replace(
                    old,
                    duplicates=tuple(sorted({*old.duplicates, *case.duplicates})),
                    other_patients=(*old.other_patients, *sorted(patients)),
                )
                self._insert(entry, self.store.parts_of(known), None, replacing=known)
            return "unchanged"
        # Only a table overrules what is stored. What a name or folder suggests merely fills a gap.
        patient_is_given = case.patient not in (None, patient_in_name(name))
        entry = replace(
            old,
            label=case.label if case.label and (case.row or not old.label) else old.label,
            patient=case.patient if patient_is_given else old.patient or case.patient,
            metadata=old.metadata | case.other_columns if case.row else case.other_columns | old.metadata,
            duplicates=tuple(sorted({*old.duplicates, *case.duplicates})),
        )
        if path and old.source and not old.source.is_still_there():
            entry = replace(entry, source=replace(old.source, path=str(path.absolute())))
        if entry == old and (annotations is None or hash_file(annotations) == old.annotations_sha256):
            return "unchanged"
        self._insert(entry, self.store.parts_of(known), annotations, replacing=known)
        return "updated"

    def remove(self, case: StoredCase) -> None:
        self.store.delete(case)
        self._removed.append(case.items)

    def refit(self, method: str | None) -> None:
        """Choose and train the embeddings again when the change ends."""
        if method is not None:
            self.store.set_setting("method", method)
        self._refit = True

    def _insert(
        self, entry: Entry, parts: list[Items], annotations: Path | None, replacing: StoredCase | None = None
    ) -> None:
        if annotations is not None:
            outlines = read_outlines(annotations)
            if not any(outline.label for outline in outlines):
                raise InputError(
                    annotations, "has no annotation with a class", "Classify them in QuPath and export again"
                )
            if all(part.boxes is None for part in parts):
                cause = f"cannot be placed: {entry.id} has no tile positions in pixels"
                raise InputError(annotations, cause, "Give features with coords and, for STAMP's, --slide-mpp")
            entry = replace(entry, annotations_sha256=hash_file(annotations))
            parts = [annotate(part, outlines, entry.bounds) for part in parts]
        whole = "region" if entry.is_image else "slide"
        parts = [replace(part, labels=[entry.label or None]) if part.level == whole else part for part in parts]
        if replacing:
            self.remove(replacing)
        self.store.insert(entry, parts)

    def finish(self) -> None:
        store = self.store
        added = range(self._first_new, store.last_item() + 1)
        if not (added or self._removed or self._refit):
            return
        patients = ArchivePatients.find(store)
        for name in reversed(LEVELS):
            count, level = store.count_items(name), Level.load(store, name)
            if not count:
                store.drop_level(name)
            elif self._refit or level is None or (level.card.provisional and added):
                from histograph.retrieval.level_fitting import fit_level  # which alone needs PyTorch

                log.info("Fitting the search over %d %ss", count, name)
                fit_level(store, name, store.setting("method") or DEFAULT, patients)
            else:
                level.update(added, self._removed)
                if count >= 2 * level.card.fitted_on and name != "tile":
                    log.warning("The archive has doubled since it was fitted; `index refit` may improve its hits")
        patients.save(store)


@contextmanager
def edit_archive(folder: Path) -> Iterator[Editor]:
    with exclusive_folder(folder):
        with open_store(folder, write=True) as store:
            editor = Editor(store)
            yield editor
            editor.finish()
            current = {index_file(folder, level, revision) for level, revision in store.revisions().items()}
        written = {file for level in LEVELS for file in folder.glob(index_file(folder, level, "[0-9a-f]" * 32).name)}
        for outdated in written - current:
            outdated.unlink()

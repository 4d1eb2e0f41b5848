"""One run of rondine-distill: choose posts, ask the teacher, train, and compare the two."""

import contextlib
import functools
import operator
import os
import shlex
from dataclasses import replace

import numpy as np

from beam_pipelines.core.base.console import say, with_progress
from beam_pipelines.core.base.files import Folder
from beam_pipelines.core.base.hashing import text_hashes
from beam_pipelines.core.dataset.dataset import Dataset
from beam_pipelines.errors import UserError
from trainer.exchange.opening import open_pretrained
from trainer.families.options import DROPOUT_KEYS
from trainer.families.weights import TOKEN_TABLE, Arrays
from trainer.labels.history import Fingerprints, TrainingHistory
from trainer.labels.splits import Splitter
from trainer.labels.table import LabelledFiles, LabelledTable
from trainer.model_folder.checkpoints import Details
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import Pretrained
from trainer.models.model import Model, build_model
from trainer.tasks.classification import Classification
from trainer.tasks.distillation import Distillation, SoftTargets, student_embeddings
from trainer.training import loop
from trainer.training.devices import connect
from trainer.training.options import DEFAULT_STUDENT, DistillOptions
from trainer.training.outcome import Outcome
from trainer.training.plan import plan_distilling
from trainer.training.schedule import check_divisible
from trainer.training.start import Start, StartFinder, check_normalizer
from trainer.workflows.distilling.comparison import Taught, score_student
from trainer.workflows.distilling.sample import PostSample, SampledPosts, choose_posts
from trainer.workflows.distilling.teacher import LogitCache, Teacher
from trainer.workflows.evaluation import store_scores

_DROPOUT = 0.1
# An epoch has each of the teacher's own training posts this many times, since few other posts show
# the rare classes as clearly.
_REPEATS_OF_TEACHERS_POSTS = 3


def run(options: DistillOptions) -> Outcome:
    return _DistillingRun(options).run()


class _DistillingRun:
    def __init__(self, options: DistillOptions) -> None:
        """Refuses all that can be refused now, before the teacher's long work."""
        self._options, self._devices = options, connect(options)
        self._dataset = Dataset.read(Folder.at(options.data))
        self._teacher = Teacher.for_dataset(
            open_pretrained(options.teacher),
            options.data,
            self._dataset.preprocessing(),
            self._devices,
        )
        self._eval_files = self._read_eval_files()
        self._start = start = self._find_student()
        self._student = build_model(start.config)  # This refuses a model that cannot classify.

        self._teacher_history = self._student_history = None
        if self._teacher.source.state.step:
            self._teacher_history = TrainingHistory.read(Folder.at(self._teacher.source.name))
        if start.resumed:
            self._student_history = TrainingHistory.read(start.folder)

        batch_size = plan_distilling(
            options, self._devices, start, rows=1
        ).schedule.train_batch_size
        micro_batches = options.gradient_accumulation_steps
        check_divisible("train_batch_size", batch_size, self._devices.replicas, micro_batches)

    def run(self) -> Outcome:
        options, folder = self._options, self._start.folder
        may_write = self._devices.is_chief and not options.eval_only

        with folder.lock() if may_write else contextlib.nullcontext():
            cache = LogitCache(folder, self._teacher.digest, may_write)
            sample = self._choose_posts(cache)
            held_out = self._ask_teacher(sample.held_out, cache, "held-out posts")
            task = None if options.eval_only else self._make_task(sample, cache, held_out)

        self._teacher.release()
        outcome = self._train(task, sample) if task else None
        if outcome and outcome.stopped_by:
            return outcome
        if not self._devices.is_chief:
            return Outcome(0, {})

        outcome = self._score(sample, cache)
        if may_write:
            store_scores(folder, outcome.details["scores"])
            student, teacher = map(shlex.quote, (options.model_dir, options.teacher))
            say(
                f"\nNext: rondine-predict --model_dir={student} --teacher={teacher} "
                "--input=posts/ --output=labelled.csv"
            )
        return outcome

    def _read_eval_files(self) -> dict[str, LabelledTable]:
        options, teacher = self._options, self._teacher.source
        paths = {"eval": options.eval_file, "test": options.test_file}
        files = LabelledFiles(paths, options.text_field, options.label_field, options.encoding)
        tables = Classification.read_labels(files, known=teacher.config.label_columns).tables
        for table in tables.values():
            Classification.check_labels(table, teacher.config, teacher.preprocessing)
            for note in table.notes:
                self._devices.say(note)
        return tables

    def _find_student(self) -> Start:
        """The student has the teacher's normalizer, and its tokenizer unless it is pre-trained."""
        options, teacher = self._options, self._teacher.source
        resumed = ModelFolder.at(options.model_dir).checkpoint_to_resume()
        if resumed and resumed.state.details.teacher_digest != self._teacher.digest:
            raise UserError(
                f"{options.model_dir} holds a model that is not a student of {teacher.name} as "
                "that now is. Name a new --model_dir."
            )
        if resumed or options.init_checkpoint:
            finder = StartFinder(options, options.model, preprocessing=None)
        else:
            finder = StartFinder(options, options.model or DEFAULT_STUDENT, teacher.preprocessing)
        start = finder.find(teacher.config.label_columns, overridden=DROPOUT_KEYS)

        preprocessing = replace(teacher.preprocessing, tokenizer=start.preprocessing.tokenizer)
        if resumed:
            advice = "Give it the dataset that it began with."
            check_normalizer(options.model_dir, start.preprocessing, preprocessing, advice)
        if start.pretrained:
            preprocessing = replace(preprocessing, base_model=start.preprocessing.base_model)
        config = start.config.with_dropout(_DROPOUT)
        return replace(start, config=config, preprocessing=preprocessing)

    def _choose_posts(self, cache: LogitCache) -> PostSample:
        preprocessing = self._start.preprocessing
        eval_rows = [
            Fingerprints.of(table.texts, preprocessing) for table in self._eval_files.values()
        ]
        return choose_posts(
            self._dataset,
            self._options.max_posts,
            preprocessing.settings,
            cached_keys=cache.keys,
            teacher_saw=self._teacher_history.trained if self._teacher_history else None,
            student_saw=self._student_history.trained if self._student_history else None,
            eval_rows=functools.reduce(operator.add, eval_rows) if eval_rows else None,
        )

    def _ask_teacher(self, posts: SampledPosts, cache: LogitCache, noun: str) -> SoftTargets:
        """Returns the teacher's logits, of which it computes only those that are not cached."""
        keys = text_hashes(posts.texts)
        new = np.flatnonzero(~np.isin(keys, cache.keys))
        if len(new):
            message = f"The teacher labels {len(new):,} {noun}."
            if len(new) < len(keys):
                message += f" It has already done {len(keys) - len(new):,}."
            self._devices.say(message)
            ids = self._teacher.source.preprocessing.tokenizer.encode(posts.take(new).texts)
            batches = self._teacher.logits(ids)
            if self._devices.is_chief:
                batches = with_progress(batches, lambda batch: len(batch[0]), len(new), noun)
            cache.add((keys[new[indices]], logits) for indices, logits in batches)
        return SoftTargets(self._start.preprocessing.tokenizer.encode(posts.texts), cache[keys])

    def _make_task(
        self, sample: PostSample, cache: LogitCache, held_out: SoftTargets
    ) -> Distillation:
        start, posts = self._start, sample.train
        if sample.left_out:
            self._devices.say(
                f"Training leaves out {sample.left_out:,} of the posts, as copies of scored rows."
            )
        if start.pretrained:
            replace(start.pretrained, preprocessing=start.preprocessing).check_unknown_tokens(
                posts.texts
            )
        train = self._ask_teacher(posts, cache, "posts")
        first_weights = {} if start.resumed or start.pretrained else self._first_weights(train)

        repeats = np.ones(len(posts.texts), int)
        if self._teacher_history:
            teacher_saw = np.isin(posts.fingerprints.keys, self._teacher_history.trained.keys)
            repeats[teacher_saw] = _REPEATS_OF_TEACHERS_POSTS
        rows = np.repeat(np.arange(len(repeats)), repeats)
        train = train.take(np.random.default_rng(0).permutation(rows))
        special = start.preprocessing.tokenizer.special
        return Distillation(train, held_out, start.config, special, first_weights)

    def _first_weights(self, train: SoftTargets) -> Arrays:
        """Returns plain random weights, with token embeddings made from the teacher's.

        Attention heads that start on a token's neighbours, as they do for pre-training, make a
        worse classifier. So the family's own initialization is bypassed.
        """
        random = np.random.default_rng(self._options.random_seed)
        weights = Model.initial_weights(self._student, random)
        teacher_weights, name = self._teacher.source.read_weights(), _token_table_name(weights)
        teacher_table = teacher_weights[_token_table_name(teacher_weights)]
        return weights | {name: student_embeddings(teacher_table, train, weights[name].shape[1])}

    def _train(self, task: Distillation, sample: PostSample) -> Outcome | None:
        """Makes the plan, and fits. Returns None if the run is already finished."""
        plan = plan_distilling(self._options, self._devices, self._start, task.train.rows)
        if plan.is_finished:
            self._devices.say(
                "This run is already finished. To go on, raise --max_posts or the epochs."
            )
            return None
        teacher, data = self._teacher.source, os.path.basename(self._dataset.folder.path)
        teacher_name = os.path.basename(teacher.name)
        if teacher.config.started_from:
            teacher_name += f", made from {teacher.config.started_from}"
        details = Details(
            max_seq_length=teacher.state.details.max_seq_length,
            teacher=teacher_name,
            teacher_digest=self._teacher.digest,
            train_file=data,
            train_texts=len(sample.train.texts),
            eval_file=data,
            eval_texts=len(sample.held_out.texts),
        )
        return loop.fit(replace(plan, details=details, files=self._history(sample).files), task)

    def _history(self, sample: PostSample) -> TrainingHistory:
        """What the teacher has seen counts too: it reaches the student through its answers."""
        trained = sample.train.fingerprints
        if self._student_history:  # The dataset may have changed since the run began.
            trained = trained.union(self._student_history.trained)
        history = TrainingHistory(
            file=os.path.basename(self._dataset.folder.path),
            digest="",
            trained_rows=np.arange(len(sample.train.texts)),
            held_rows=np.arange(0),
            trained=trained,
            choosing=sample.held_out.fingerprints,
        )
        return history.after(self._teacher_history) if self._teacher_history else history

    def _score(self, sample: PostSample, cache: LogitCache) -> Outcome:
        start = self._start
        splitter = Splitter(None, self._eval_files, start.config.label_columns, start.preprocessing)
        split = splitter.for_trained(start.folder, only_scoring=True)
        for note in splitter.notes:
            say(note)
        student = Pretrained.from_folder(start.folder)
        train, held_out = (_taught(posts, cache) for posts in (sample.train, sample.held_out))
        return score_student(student, self._teacher.source, train, held_out, split)


def _taught(posts: SampledPosts, cache: LogitCache) -> Taught:
    """Returns the posts that the teacher has labelled. With --eval_only, that may not be all."""
    keys = text_hashes(posts.texts)
    rows = np.flatnonzero(np.isin(keys, cache.keys))
    return Taught([posts.texts[row] for row in rows], cache[keys[rows]])


def _token_table_name(weights: Arrays) -> str:
    return next(name for name in weights if name.endswith(TOKEN_TABLE))

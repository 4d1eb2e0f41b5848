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
from beam_pipelines.core.reading.posts import Fields, ReadSettings
from beam_pipelines.errors import UserError
from trainer.exchange.opening import open_pretrained
from trainer.families.shape import DROPOUT_KEYS
from trainer.labels.history import Fingerprints, History
from trainer.labels.splits import Splitter
from trainer.labels.table import Table, given_files, label_fields, read_tables
from trainer.model_folder.folder import ModelFolder
from trainer.model_folder.pretrained import MOST_TOKENS
from trainer.model_folder.weights import Arrays
from trainer.models.model import build_model
from trainer.models.module import Model
from trainer.tasks.distillation import Distillation, Lesson
from trainer.training import loop
from trainer.training import plan as schedule
from trainer.training.data.compatibility import check_normalizer
from trainer.training.devices import connect
from trainer.training.loop import Outcome
from trainer.training.start import Start, choose_start
from trainer.workflows.distilling.comparison import compare
from trainer.workflows.distilling.embeddings import first_embeddings, token_table
from trainer.workflows.distilling.options import DEFAULT_STUDENT, DistillOptions
from trainer.workflows.distilling.sample import Posts, Sample, choose_posts
from trainer.workflows.distilling.teacher import Answers, Teacher

_DROPOUT = 0.1
_REPEATS_OF_THE_TEACHERS_OWN = 3  # In an epoch. Few other posts show the rare classes as clearly.
_TEACHER_DIGEST = "teacher_digest"  # A key of a state's details.


class Run:
    def __init__(self, options: DistillOptions) -> None:
        """Whatever can be refused is refused here, before the teacher's long work."""
        self._options, self._devices = options, connect(options)
        self._dataset = Dataset.read(Folder.at(options.data))
        source, done = open_pretrained(options.teacher), self._dataset.preprocessing()
        self._teacher = Teacher.of(source, options.data, done, self._devices)
        self._tables = self._read_tables()
        self._start = self._choose_start()
        self._student = build_model(self._start.config)  # A GPT is refused.
        self._taught = History.read(Folder.at(source.name)) if source.state.step else None
        self._learnt = History.read(self._start.folder) if self._start.resumed else None
        plan = schedule.Plan.make(options, self._start.config.training, 1)
        parts = self._devices.replicas, options.gradient_accumulation_steps
        schedule.check_divisible("train_batch_size", plan.train_batch_size, *parts)

    def finish(self) -> Outcome:
        options, folder, is_chief = self._options, self._start.folder, self._devices.is_chief
        writes = is_chief and not options.eval_only
        objective = None
        with folder.lock() if writes else contextlib.nullcontext():
            answers = Answers(folder, self._teacher.digest, writes)
            sample = self._sample(answers)
            held_out = self._lesson(sample.held_out, answers, "held-out posts")
            if not options.eval_only:
                objective = self._objective(sample, answers, held_out)
        if objective and (outcome := self._train(objective, sample)).stopped_by:
            return outcome
        if not is_chief:
            return Outcome(0, {})

        config, preprocessing = self._start.config, self._start.preprocessing
        splitter = Splitter(None, self._tables, config.label_columns, preprocessing)
        split = splitter.for_trained(folder, only_scoring=True)
        for note in splitter.notes:
            say(note)
        outcome = compare(folder, self._teacher, sample.held_out.texts, held_out, split, writes)
        if writes:
            name = shlex.quote(options.model_dir)
            say(f"\nNext: rondine-predict --model_dir={name} --input=posts/ --output=labelled.csv")
        return outcome

    def _read_tables(self) -> dict[str, Table]:
        options, columns = self._options, self._teacher.source.config.label_columns
        paths = given_files(eval=options.eval_file, test=options.test_file)
        settings = ReadSettings(Fields(options.text_field), options.encoding)
        fields = label_fields(options.label_field, columns)
        tables = read_tables(paths, settings, fields, bool(options.label_field))
        for table in tables.values():
            table.class_ids(columns)  # It refuses a class that the teacher lacks.
            for note in table.notes:
                self._say(note)
        return tables

    def _choose_start(self) -> Start:
        options, teacher = self._options, self._teacher.source
        own = ModelFolder.at(options.model_dir).checkpoint_to_resume()
        if own and own.state.details.get(_TEACHER_DIGEST) != self._teacher.digest:
            raise UserError(
                f"{options.model_dir} holds a model that is not a student of {teacher.name} as "
                "that now is. Name a new --model_dir."
            )
        model = options.model or (None if own or options.init_checkpoint else DEFAULT_STUDENT)
        columns = teacher.config.label_columns
        # A pre-trained student keeps its own tokenizer.
        given = None if own or options.init_checkpoint else teacher.preprocessing
        start = choose_start(options, model, given, open_pretrained, columns, DROPOUT_KEYS)
        preprocessing = replace(teacher.preprocessing, tokenizer=start.preprocessing.tokenizer)
        if own:
            advice = "Give it the dataset that it began with."
            check_normalizer(options.model_dir, start.preprocessing, preprocessing, advice)
        if start.borrowed:
            preprocessing = replace(preprocessing, base_model=start.preprocessing.base_model)
        config = start.config.with_dropout(_DROPOUT)
        return replace(start, config=config, preprocessing=preprocessing)

    def _sample(self, answers: Answers) -> Sample:
        preprocessing = self._start.preprocessing
        scored = [Fingerprints.of(each.texts, preprocessing) for each in self._tables.values()]
        return choose_posts(
            self._dataset,
            self._options.max_posts,
            preprocessing.settings,
            answers.keys,
            self._taught.trained if self._taught else None,
            functools.reduce(operator.add, scored) if scored else None,
            self._learnt.trained if self._learnt else None,
        )

    def _lesson(self, posts: Posts, answers: Answers, what: str) -> Lesson:
        """The teacher is asked only about the posts whose answers are not stored."""
        keys = text_hashes(posts.texts)
        if len(new := np.flatnonzero(~np.isin(keys, answers.keys))):
            done = f" It has already done {len(keys) - len(new):,}." * (len(new) < len(keys))
            self._say(f"The teacher labels {len(new):,} {what}.{done}")
            ids = self._teacher.source.preprocessing.tokenizer.encode(posts.take(new).texts)
            batches = self._teacher.logits(ids)
            if self._devices.is_chief:
                batches = with_progress(batches, lambda batch: len(batch[0]), len(new), what)
            answers.add((keys[new[texts]], logits) for texts, logits in batches)
        return Lesson(self._start.preprocessing.tokenizer.encode(posts.texts), answers[keys])

    def _objective(self, sample: Sample, answers: Answers, held_out: Lesson) -> Distillation:
        start, posts = self._start, sample.train
        if sample.left_out:
            self._say(f"{sample.left_out:,} posts are left out: they copy rows to score on.")
        if start.borrowed:
            replace(start.borrowed, preprocessing=start.preprocessing).check_spelling(posts.texts)
        train = self._lesson(posts, answers, "posts")
        first = {} if start.resumed or start.borrowed else self._first_weights(train)
        is_own = np.isin(posts.prints.keys, self._taught.trained.keys if self._taught else [])
        rows = np.repeat(np.arange(len(is_own)), np.where(is_own, _REPEATS_OF_THE_TEACHERS_OWN, 1))
        train = train.take(np.random.default_rng(0).permutation(rows))
        special = start.preprocessing.tokenizer.special
        return Distillation(train, held_out, start.config, special, first)

    def _first_weights(self, train: Lesson) -> Arrays:
        """Plainly random, but for the embeddings: heads that start on a word's neighbours, as they
        do for pre-training, make a worse classifier."""
        random = np.random.default_rng(self._options.random_seed)
        ours = Model.initial_weights(self._student, random)
        theirs, name = self._teacher.source.read_weights(), token_table(ours)
        table = first_embeddings(theirs[token_table(theirs)], train, ours[name].shape[1])
        return ours | {name: table}

    def _train(self, objective: Distillation, sample: Sample) -> Outcome:
        options, start, teacher = self._options, self._start, self._teacher.source
        rows, data = objective.train.rows, os.path.basename(self._dataset.folder.path)
        defaults = schedule.for_distilling(options, start.config.training, rows)
        plan = schedule.Plan.make(options, defaults, rows)
        if start.resumed and start.resumed.state.step >= plan.num_train_steps:
            self._say("This run is already finished. To go on, raise --max_posts or the epochs.")
            return Outcome(start.resumed.state.step, {})
        details = {x: teacher.state.details[x] for x in [MOST_TOKENS] if x in teacher.state.details}
        base = f", made from {teacher.config.started_from}" if teacher.config.started_from else ""
        details["teacher"] = f"{os.path.basename(teacher.name)}{base}"
        details[_TEACHER_DIGEST] = self._teacher.digest
        for role, posts in {"train": sample.train, "eval": sample.held_out}.items():
            details |= {f"{role}_file": data, f"{role}_texts": len(posts.texts)}
        config = replace(start.config, training=defaults)
        start = replace(start, config=config, details=details, files=self._history(sample).files)
        period = options.save_checkpoints_steps or schedule.steps_between_evaluations(plan)
        options = replace(options, save_checkpoints_steps=period)
        return loop.fit(options, self._devices, start, objective)

    def _history(self, sample: Sample) -> History:
        """What the teacher has seen counts too: it reaches the student through its answers."""
        trained, rows = sample.train.prints, np.arange(len(sample.train.texts))
        if self._learnt:  # The dataset may have changed since the run began.
            before = self._learnt.trained
            trained += before.take(np.flatnonzero(~np.isin(before.keys, trained.keys)))
        name, choosing = self._dataset.folder.path, sample.held_out.prints
        own = History(name, "", rows, rows[:0], trained, choosing)
        return own.after(self._taught) if self._taught else own

    def _say(self, text: str) -> None:
        if self._devices.is_chief:
            say(text)

"""The contract of each primitive. The modules `reference` and `gpu` both fulfil it.

Every primitive is local to one rank. Labels and ids are global. `bits` is a mask in which column
c of a block is bit c % 32 of its row's word c // 32.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from megatron_xent.kernels.blocks import Block, Product, Values
from megatron_xent.kernels.divergences import Objective
from megatron_xent.kernels.fp8 import Operand, SplitSlab
from megatron_xent.kernels.listed import Faults, Listed, Merged, TopKGradient, TopKLogits, TopKRows
from megatron_xent.kernels.slots import Replacements
from megatron_xent.kernels.sparse import Entries, Sample
from megatron_xent.kernels.tables import Results, Wanted


class Labels(NamedTuple):
    ids: Tensor  # [N] int64: a global id, IGNORED or BAD
    ones: Tensor  # [N], the scale at temperature 1: writing it here saves a launch
    mean_factor: Tensor  # 1 over the summed weight of the counted tokens, or 0 if there is none
    census: Tensor


class SoftmaxRows(NamedTuple):
    """What a softmax's forward leaves for its backward."""

    summary: Tensor  # this rank's `Summary` table
    softmax: Tensor  # the `Softmax` table
    kept: Tensor | Sample | None  # a slab of E, or what was drawn from it

    def pick(self, rows: Tensor) -> "SoftmaxRows":
        """Without the slab."""
        summary, softmax = self.summary.index_select(1, rows), self.softmax.index_select(1, rows)
        return SoftmaxRows(summary, softmax, None)


class Correction(NamedTuple):
    """Rounding shifts G's row sum by `residual`, which leaks W's common part into dX.

    Subtracting `residual * W[label]` cancels it. Where the label is on another rank, row 0 serves.
    """

    residual: Tensor
    weight: Tensor
    labels: Tensor
    first_id: int


class Kernels(Protocol):
    def slab_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """What E and G are stored as, for inputs of `dtype`."""

    def summary_bytes(self, weight: Tensor | None, wanted: Wanted) -> tuple[int, int]:
        """(bytes, columns) of a tile: the scratch that one row needs for each of its tiles."""

    def describe_forward(self, weight: Tensor) -> str:
        """For people: the kernel that multiplies by `weight` in forward."""

    def read_labels(
        self,
        labels: Tensor,
        weights: Tensor | None,
        masked: Tensor | None,
        ignore_index: int,
        vocab_size: int,
        dtype: torch.dtype,
        weight: Tensor | None,
    ) -> Labels:
        """Mark the ignored and the bad among [N] labels, and take their census.

        A token whose entry of `weights` is 0 is ignored. One that is `masked` still counts.
        `weight` is W, which is sampled for LARGE_OFFSET if given.
        """

    def summarize(
        self,
        block: Block,
        labels: Tensor,
        bits: Tensor | None,
        wanted: Wanted,
        out: Tensor,
        exponentials: Tensor | None = None,
        values: Tensor | None = None,
        census: Tensor | None = None,
        sample: Sample | None = None,
    ) -> None:
        """Fill the `Summary` table `out`, over the columns that `bits` allows.

        `exponentials` receives the first columns of E times the softcap's slope, with 0 at the
        label and in rows that are not finite. Where `keeps_logits` says so, it receives the capped
        logits instead, in a form that only `gradient_from_kept` reads. A 16-bit slab's rows must
        then be as wide as `with_tops` says. `values` receives a product's raw logits; its
        rows must have room for whole steps of SLAB_STEP columns.
        If a product's `census` says SKIPS, nothing is computed. The host does not wait to see.
        With a `sample`, `exponentials` receives all of E without the slope, to `draw` from.
        """

    def combine(
        self,
        summaries: Tensor,
        labels: Tensor,
        like: Tensor,
        wanted: Wanted,
        vocab_size: int = 1,
    ) -> tuple[Tensor, Results]:
        """Merge [ranks, `Summary`, N] in rank order: the `Softmax` table, and the results.

        A lone rank may leave out the first dimension. Only label smoothing needs `vocab_size`.
        """

    def weighted_sum(self, values: Tensor, weights: Tensor | None, factor: Tensor | None) -> Tensor:
        """sum(values * weights) * factor, summed in fp64."""

    def coefficients(
        self,
        rows: SoftmaxRows,
        labels: Tensor,
        scale: Tensor,
        softcap: float | None,
        first_id: int,
        vocab_size: int,
        wanted: Wanted,
        upstream: Results,
        largest_slot: Tensor | None,
        defers_scale: bool,
        factor: Tensor | None,
    ) -> Tensor:
        """This rank's `Coefficient` table. SCALE is 0 for a row without a gradient.

        With `defers_scale`, a gradient without entropy or label smoothing is E itself: LINEAR is 1,
        or a power of two for an extreme upstream gradient. Then `rows.kept` may be given, and is
        turned into G in place. Any other has such a SCALE. Without `defers_scale`, SCALE is 1.
        `largest_slot` bounds gradients that the caller will add to G, and leaves it all slots.
        `upstream.loss` may be one number for all tokens. It is multiplied by `factor`, if given.
        """

    def softmax_gradient(
        self,
        block: Block,
        labels: Tensor,
        bits: Tensor | None,
        coefficients: Tensor,
        is_plain: bool,
        out: Tensor,
        add: bool,
        residual: Tensor | None,
        whole_sums: bool,
    ) -> None:
        """Write or add G to `out`, with 0 at the label and where `bits` forbids.

        `is_plain` promises that LOG and CONSTANT are 0. `residual` receives each row's residual,
        or with `whole_sums` its sum as stored.
        """

    def gradient_from_kept(
        self,
        kept: Values,
        labels: Tensor,
        coefficients: Tensor,
        residual: Tensor,
        *,
        holds_e: bool,
        is_plain: bool,
        fills_slot: bool,
        summed_columns: int,
    ) -> None:
        """`softmax_gradient` in place, from the logits that `summarize` kept, or from an E that it
        kept without a softcap. With `fills_slot`, the label gets its SLOT.

        `summed_columns` is 0, or all of this rank's. Then `residual` is each row's sum as stored,
        less the exact sum over so many columns: the caller adds the `whole_sums` of other slabs.
        """

    def add_slots(
        self,
        slab: Tensor,
        first_id: int,
        ids: Tensor,
        values: Tensor,
        residual: Tensor | None,
        scale: Tensor | None = None,
    ) -> None:
        """Add `values` [N, K] at the `ids` within the slab, and their rounding to `residual`.

        The values are first divided by their rows' `scale`, and count as 0 where that is 0.
        """

    def replace_slots(
        self,
        slab: Tensor,
        first_id: int,
        slots: Replacements,
        residual: Tensor | None,
        recounts: bool,
    ) -> None:
        """Write the slots' `values` [N, K] at their `ids` within the slab, over their `scale`.

        `residual` is a row's stored sum less its exact sum, which grows by `changes`. In the rows
        that `restarts` marks, the old residual is too noisy to use. There it becomes the rounding
        of these values alone; or with `recounts`, the new stored sum less `changes`, from which
        the caller takes the exact sum that the row had.
        """

    def scale_rows(
        self,
        source: Tensor,
        scale: Tensor,
        out: Tensor,
        correction: Correction | None = None,
        second: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """out = scale[:, None] * (source - correction), and 0 in rows of scale 0, even from NaN.

        `second` is another (source, out) of the same shape, to be scaled in the same launch.
        """

    def match_rows(
        self,
        summaries: Tensor,
        labels: Tensor,
        scale: Tensor,
        objective: Objective,
        are_probabilities: bool,
        out: Tensor,
    ) -> None:
        """Fill the `Match` table but for CENTRE, for an upstream gradient of 1.

        `summaries` is [ranks, blocks, `Summary`, N]: the student's block, and then the teacher's.
        Soft cross-entropy takes probabilities as they are, like torch. A KL normalises them.
        """

    def divergence(
        self,
        student: Values,
        teacher: Values,
        labels: Tensor,
        match: Tensor,
        objective: Objective,
        sums: bool,
        gradient: Tensor | None,
        residual: Tensor,
    ) -> Tensor | None:
        """With `sums`, return [2, N] in fp64: the block's part of the divergence, and of CENTRE.

        `gradient` receives the first columns of the raw logits' gradient, weighted as the `Match`
        table says, and `residual` then each row's residual.
        """

    def finish_divergence(
        self, sums: Tensor, labels: Tensor, match: Tensor, objective: Objective, out: Results
    ) -> None:
        """Add [ranks, 2, N] `sums` in rank order. Fill CENTRE, and the loss and its two parts."""

    def read_top_k(
        self, ids: Tensor, log_probs: Tensor, labels: Tensor, vocab_size: int
    ) -> tuple[TopKRows, Faults]:
        """Drop the fillers and second copies in a teacher's [..., K] rows, and find each `Fault`.

        An ignored token's entries are all fillers. A row with a fault gets BAD in `rest_labels`.
        """

    def top_k_losses(self, student: TopKLogits, teacher: TopKRows, objective: Objective) -> Results:
        """`loss`, `divergence` and `label_loss`, which are 0 for ignored tokens."""

    def top_k_gradient(
        self, student: TopKLogits, teacher: TopKRows, objective: Objective, upstream: Tensor
    ) -> TopKGradient:
        """Of that `loss`. It is 0 for ignored tokens and where `upstream` is, even from NaN."""

    def read_ids(
        self, ids: Tensor, labels: Tensor, vocab_size: int
    ) -> tuple[Tensor, Tensor, Faults]:
        """[..., K] ids as [N, K] int64, with -1 for ignored tokens; the labels; and the faults.

        The only fault is an id outside [-1, vocab_size). It becomes 0, and its row's label BAD.
        """

    def listed_log_probs(
        self, block: Block, raw: Tensor, ids: Tensor, merged: Merged, top_k: int, trains: bool
    ) -> tuple[Tensor, Tensor, Listed | None]:
        """[N, K] log-probabilities from raw logits; their ids; and a `Listed` if it `trains`.

        The last `top_k` columns are ranked: their ids may be int32, and become -1 for ignored
        tokens. An id of -1 gives 0, but -inf among the ranked of a token that counts. The
        summaries must have BELOW_TOP.
        """

    def listed_gradient(
        self,
        listed: Listed,
        softmax: Tensor,
        labels: Tensor,
        scale: Tensor,
        softcap: float | None,
        upstream: Results,
        sampled_ids: range | None,
        may_repeat: bool,
    ) -> tuple[Tensor, Tensor, Replacements]:
        """What reaches `log_prob` and `logsumexp` in all, and the listed ids' own gradients.

        Those are formed in fp64, since `upstream.listed` may cancel against p: for a confident
        token, or a close teacher. A repeated id's first entry takes all of its gradient, and the
        others get -1. Unless ids `may_repeat`, none is looked for.
        `moments` are summed over `sampled_ids`, if given.
        """

    def listed_logits(self, block: Block, ids: Tensor, like_gemm: bool = False) -> Tensor:
        """Raw logits at [N, K] ids, and 0 for ids outside the block.

        Logits that will meet a `Summary` ask to round `like_gemm`, so that the errors cancel. That
        is coarser than a sum in fp32, and far coarser under TF32.
        """

    def finished_logits(self, block: Block, raw: Tensor) -> Tensor:
        """[N, K] raw logits after softcap and temperature: in fp64, rounded as a `Summary`'s."""

    def ranking_bytes(self, columns: int, count: int) -> int:
        """The scratch that `largest_logits` needs for one row."""

    def largest_logits(self, block: Values, count: int) -> tuple[Tensor, Tensor]:
        """Each row's `count` largest raw logits, unsorted, and their ids in int32. The block has
        so many columns. NaN is the largest. Among equals, the lowest ids are taken and come first.
        """

    def draw_bytes(self, weight: Tensor) -> tuple[int, int]:
        """As `summary_bytes`, for `draw`."""

    def draw(self, block: Product, labels: Tensor, slab: Tensor, sample: Sample) -> None:
        """Fill `sample` with the entries under K evenly spaced points on each row's magnitudes.

        The first id will balance the row. It is the label, whose entry must be 0. Where the block
        lacks that, it is the largest entry's, which the points then leave out. A row's hidden
        state, label and mass are its seed. Rows must have room for a multiple of 8 columns.
        """

    def settle(self, sample: Sample, shares: Tensor | None) -> Sample:
        """The draws as an unbiased estimate of their rows, each id once, and then NO_ID.

        An entry under a step counts as one step. The first makes its row sum to SUM. With this
        rank's `shares` of the rows' mass, the draws are thinned to the step of the whole mass.
        """

    def sparse_hidden_product(
        self,
        out: Tensor,
        entries: Entries,
        weight: Tensor,
        add: bool,
        rank_one: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """out (+)= G W, plus the outer product of `rank_one`, which the rows' scale applies to."""

    def sparse_weight_product(
        self,
        out: Tensor | None,
        bias_out: Tensor | None,
        entries: Entries,
        hidden: Tensor,
        add: bool,
        shared_row: Tensor | None = None,
    ) -> None:
        """out (+)= G' X + shared_row, rounded once, and bias_out += the sums of G's columns."""

    def why_not_fp8(self, weight: Tensor) -> str | None:
        """None if the four primitives below can run where this bf16 weight is."""

    def split_slab(self, slab: Tensor, thresholds: Tensor) -> SplitSlab:
        """In place. The slab's memory must be padded to whole blocks, and becomes the tail's.

        An entry is heavy from its row's threshold on. A row with over MOST_HEAVY gets a NaN unit.
        """

    def fp8_operand(self, matrix: Tensor, centre: Tensor | None, scale: Tensor | None) -> Operand:
        """Of scale[:, None] * (matrix - centre), with 0 in rows of scale 0, even from NaN."""

    def add_tail_hidden_product(
        self, out: Tensor, tail: Tensor, units: Tensor, weight: Operand
    ) -> None:
        """out += units[:, None] * (tail @ weight), for columns of a tail from a block's start."""

    def tail_weight_product(self, out: Tensor, tail: Tensor, hidden: Operand, add: bool) -> None:
        """out (+)= tail' @ hidden."""

    def pack_bits(
        self, allowed: Tensor, order: Tensor | None, unrestricted: Tensor, out: Tensor
    ) -> None:
        """Set the bits of a bool mask, and every bit of the `unrestricted` rows."""

    def mark_bits(
        self, ids: Tensor, starts: Tensor, stops: Tensor, first_id: int, columns: int, out: Tensor
    ) -> None:
        """Set row i's bits for `ids[starts[i]:stops[i]]`, and clear all others."""

    def mark_unlisted(self, ids: Tensor, first_id: int, columns: int, out: Tensor) -> None:
        """Clear each row's bits for its [N, K] ids, and set all others."""

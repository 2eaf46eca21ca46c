//! Products whose rows come in groups. Dead rows and their scales always hold NaN.

use std::ops::Range;

use ferrogemm::DType::{self, BF16, E4M3, F16, F32, I32, I64};
use ferrogemm::internals::{Cluster, GemmPlan, KernelPath, Tiling};
use ferrogemm::{DeviceSpec, GroupedGemm, RowGroups, Stream, Tensor};
use ferrogemm_suite::oracle::Expected;
use ferrogemm_suite::{
    Array, Case, Data, Factor, Kind, Layout, Placed, PlacedFactor, Rng, Scaling, Target, Test,
    tests, tiled_plans,
};

use crate::grouping::{self, Trial, window};
use crate::kernels::assert_compiles_cleanly;

/// What outputs hold at first.
const UNTOUCHED: f64 = 7.0;

pub fn tests() -> Vec<Test> {
    let mut tests = tests![
        Kind::ALL => tiles_stay_in_their_groups, every_form_and_type, entries_out_of_range,
            many_groups, few_rows_in_a_large_buffer, zero_padding, empty_axes, bits_repeat,
            random_groups, zeros_only_follow_groups;
        &[Kind::Cpu] => kernels_compile_cleanly;
        Kind::KERNELS => every_kind_of_tiling, rows_arrive_in_pieces, last_waves_are_split, heavy_groups_mix_with_light_ones, windows_take_any_labels;
    ];
    let captures = tests![Kind::KERNELS => a_graph_follows_new_groups];
    tests.extend(captures.into_iter().map(|test| Test { alone: true, ..test }));
    tests
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    Labels,
    Offsets,
    Ends(usize),
    Counts,
}

const FORMS: [Form; 4] = [Form::Labels, Form::Offsets, Form::Ends(32), Form::Counts];

#[derive(Clone, Debug)]
struct Grouped {
    /// Its M is the rows of the buffer, or of each group's matrix.
    case: Case,
    form: Form,
    count: usize,
    entries: Vec<i32>,
    indices: DType,
    /// What the entries must be read as: each run of live rows, with its group.
    runs: Vec<(usize, Range<usize>)>,
    zero_padding: usize,
    expected_rows: Option<usize>,
    /// Ones in `a`, and `g + 1` in `b[g]`, under scales of one.
    is_constant: bool,
    tiling: Option<Tiling>,
}

impl Grouped {
    /// Groups of these sizes, with a few dead rows wherever the form allows.
    fn new(case: Case, form: Form, sizes: &[usize]) -> Self {
        let spans = match form {
            Form::Labels => grouping::spans(1, sizes, 3),
            Form::Offsets => grouping::spans(2, sizes, 1),
            Form::Ends(alignment) => grouping::spans(0, sizes, alignment),
            Form::Counts => sizes.iter().map(|&size| 0..size).collect(),
        };
        let m = spans.iter().map(|span| span.end).max().unwrap_or(0) + 5;
        Self::at(Case { m, ..case }, form, &spans)
    }

    fn at(case: Case, form: Form, spans: &[Range<usize>]) -> Self {
        let ends = spans.iter().map(|span| span.end as i32);
        let label = |row| spans.iter().position(|span| span.contains(&row));
        let entries = match form {
            Form::Labels => (0..case.m).map(|row| label(row).map_or(-1, |g| g as i32)).collect(),
            Form::Offsets => [spans[0].start as i32].into_iter().chain(ends).collect(),
            Form::Ends(_) | Form::Counts => ends.collect(),
        };
        Self {
            case,
            form,
            count: spans.len(),
            entries,
            indices: I32,
            runs: spans.iter().cloned().enumerate().collect(),
            zero_padding: 1,
            expected_rows: None,
            is_constant: false,
            tiling: None,
        }
    }

    fn shape(&self, cols: usize) -> Vec<usize> {
        [self.count, self.case.m, cols][usize::from(self.form != Form::Counts)..].to_vec()
    }

    /// The matrix of `a` and of the output that a group's rows lie in.
    fn matrix(&self, group: usize) -> usize {
        if self.form == Form::Counts { group } else { 0 }
    }

    /// For each row of all matrices, whether it is live.
    fn live_rows(&self) -> Vec<bool> {
        let mut is_live = vec![false; self.shape(1).iter().product()];
        for (group, rows) in &self.runs {
            is_live[self.matrix(*group) * self.case.m..][rows.clone()].fill(true);
        }
        is_live
    }

    fn generate(&self) -> [Factor; 2] {
        let Case { n, k, input, scalings, data, seed, .. } = self.case;
        let rng = &mut Rng::with_seed(seed);
        let mut a = Factor::random(input, &self.shape(k), scalings[0], data, rng);
        let mut b = Factor::random(input, &[self.count, n, k], scalings[1], data, rng);
        if self.is_constant {
            a.values.values.fill(1.0);
            b.values = Array::from_fn(input, &b.values.shape, |at| (at / (n * k) + 1) as f64);
            a.scales.iter_mut().chain(&mut b.scales).for_each(|scales| scales.values.fill(1.0));
        }
        let has_row_scales = matches!(scalings[0], Scaling::Token | Scaling::Row);
        let (is_live, scales) = (self.live_rows(), a.scales.iter_mut().filter(|_| has_row_scales));
        for array in scales.chain([&mut a.values]) {
            let cols = array.extents()[2];
            let dead = array.values.iter_mut().enumerate().filter(|(at, _)| !is_live[at / cols]);
            dead.for_each(|(_, value)| *value = f64::NAN);
        }
        [a, b]
    }

    fn place(&self, stream: &Stream, factors: &[Factor; 2]) -> ([PlacedFactor; 2], Placed) {
        let Case { layouts, scale_layouts, n, output, out_layout, .. } = self.case;
        let place =
            |at: usize| PlacedFactor::new(stream, &factors[at], layouts[at], scale_layouts[at]);
        let out = Array::filled(output, &self.shape(n), UNTOUCHED);
        ([0, 1].map(place), Placed::output(stream, &out, out_layout))
    }

    fn gemm<'a>(&self, [a, b]: &'a [PlacedFactor; 2], entries: Tensor<'a>) -> GroupedGemm<'a> {
        let groups = match self.form {
            Form::Labels => RowGroups::Labels(entries),
            Form::Offsets => RowGroups::Offsets(entries),
            Form::Ends(alignment) => RowGroups::Ends { ends: entries, alignment },
            Form::Counts => RowGroups::Counts(entries),
        };
        let gemm = GroupedGemm::new(a.operand(), b.operand().t(), groups);
        self.expected_rows
            .map_or(gemm, |rows| gemm.expected_rows(rows))
            .zero_padding(self.zero_padding)
    }

    fn run(&self, target: &Target, factors: &[Factor; 2]) -> Array {
        let stream = grouping::with_settings(&target.stream, &self.case, self.tiling);
        let (placed, mut out) = self.place(&stream, factors);
        let entries = grouping::place_entries_as(
            self.indices,
            &stream,
            &self.entries,
            self.case.scale_layouts[0],
        );
        let result = self.gemm(&placed, entries.tensor()).run(&stream, out.tensor_mut());
        result.unwrap_or_else(|error| panic!("{error}"));
        out.read()
    }

    fn plans(&self, device: &DeviceSpec) -> Vec<GemmPlan> {
        let stream = grouping::with_settings(&Stream::cpu(), &self.case, None);
        let (placed, out) = self.place(&stream, &self.generate());
        let entries = grouping::place_entries(&stream, &self.entries, Layout::ROWS);
        let gemm = self.gemm(&placed, entries.tensor());
        tiled_plans(&gemm, device, stream.settings(), &out.tensor())
    }

    fn check_live_rows(&self, factors: &[Factor; 2], found: &Array) {
        let Case { n, k, data, .. } = self.case;
        let [a, b] = factors.each_ref().map(Factor::scaled);
        let plain = |values| Factor { values, scales: None };
        for (group, rows) in self.runs.iter().filter(|(_, rows)| !rows.is_empty()) {
            let left = plain(window(&a, self.matrix(*group), rows.clone(), 0..k));
            let right = plain(window(&b, *group, 0..n, 0..k));
            Expected::product(&left, &right, 1.0, |_| 0.0)
                .check(&window(found, self.matrix(*group), rows.clone(), 0..n), data);
        }
    }

    fn check(target: &Target, grouped: &Self) {
        let factors = grouped.generate();
        let found = grouped.run(target, &factors);
        grouped.check_live_rows(&factors, &found);

        let Case { m, n, .. } = grouped.case;
        let (mut expected, mut is_padding) = (found.clone(), false);
        for (row, is_live) in grouped.live_rows().into_iter().enumerate() {
            is_padding = is_live || (is_padding && row % m % grouped.zero_padding != 0);
            if !is_live {
                expected.values[row * n..][..n].fill(if is_padding { 0.0 } else { UNTOUCHED });
            }
        }
        found.assert_equals(&expected);
    }
}

/// M is the buffer's rows, or is set by the groups.
fn fp8(m: usize) -> Case {
    Case::new(E4M3, [m, 136, 272])
}

fn tiles_stay_in_their_groups(target: &Target) {
    let case = |m, k| Case::new(E4M3, [m, 128, k]);
    let unaligned = [0..128, 128..258, 320..385];
    let all = [
        Grouped::at(case(16, 128), Form::Counts, &[0..16, 0..3, 0..0, 0..16]),
        Grouped::at(case(16, 512), Form::Counts, &[0..3, 0..0]),
        Grouped::at(case(385, 128), Form::Labels, &unaligned),
        Grouped::at(case(385, 128), Form::Ends(64), &unaligned),
    ];
    let constant = all.clone().map(|grouped| Grouped { is_constant: true, ..grouped });
    target.each_or_half(all.into_iter().chain(constant), Grouped::check);
}

fn every_form_and_type(target: &Target) {
    let (nn, bf16) = ([Layout::ROWS, Layout::PADDED_COLUMNS], Case { input: BF16, ..fp8(0) });
    let cases = [
        fp8(0),
        Case { layouts: nn, scale_layouts: [Layout::COLUMNS; 2], output: F32, ..fp8(0) },
        Case { scalings: [Scaling::Row; 2], ..fp8(0) },
        bf16,
        Case { layouts: nn, input: F16, output: F16, ..bf16 },
        Case { layouts: [Layout::PADDED_COLUMNS; 2], out_layout: Layout::ODD_OFFSET, ..bf16 },
    ];
    let all = cases.map(|case| FORMS.map(|form| Grouped::new(case, form, &[70, 0, 1, 131])));
    target.each_or_half(all.into_iter().flatten(), Grouped::check);
}

fn entries_out_of_range(target: &Target) {
    let (least, most) = (i32::MIN, i32::MAX);
    let read_as = |form, entries: &[i32], spans: &[Range<usize>]| Grouped {
        entries: entries.to_vec(),
        ..Grouped::at(fp8(40), form, spans)
    };
    let labels = [[2, 2, 3, -1, 0], [least, 1, most, 2, -7]].repeat(4).concat();
    let live = labels.iter().enumerate().filter(|(_, label)| (0..3).contains(*label));
    let runs = live.map(|(row, &label)| (label as usize, row..row + 1)).collect();
    let nothing = [0..0, 0..0, 0..0];
    let all = [
        Grouped { runs, ..read_as(Form::Labels, &labels, &nothing) },
        read_as(Form::Labels, &[3; 40], &nothing),
        read_as(Form::Counts, &[most, least, 41], &[0..40, 0..0, 0..40]),
        read_as(Form::Counts, &[0, -1, 0], &nothing),
        read_as(Form::Offsets, &[least, 9, 4, most], &[0..9, 9..9, 9..40]),
        read_as(Form::Offsets, &[most, 1, 2, 3], &nothing),
        read_as(Form::Ends(16), &[5, 9, most], &[0..5, 16..16, 16..40]),
        read_as(Form::Ends(1 << 30), &[5, most, least], &[0..5, 40..40, 40..40]),
    ];
    let int64 = all.clone().map(|grouped| Grouped { indices: I64, ..grouped });
    target.each_or_half(all.into_iter().chain(int64), Grouped::check);
}

fn zeros_only_follow_groups(target: &Target) {
    let labelled = |labels: &[i32], spans: &[Range<usize>], zero_padding| Grouped {
        entries: labels.to_vec(),
        zero_padding,
        ..Grouped::at(fp8(labels.len()), Form::Labels, spans)
    };
    let all = [
        labelled(&[-1, 5, 5, 5, 5, 5, 0, 0], &[6..8, 0..0], 5),
        labelled(&[1, -1, 7, 7, 7, -2, -2, 2, 0], &[8..9, 0..1], 4),
    ];
    target.each_or_half(all, Grouped::check);
}

fn many_groups(target: &Target) {
    let sizes: Vec<_> = (0..70).map(|group| if group / 32 == 1 { 0 } else { group % 5 }).collect();
    let forms = [Form::Labels, Form::Offsets, Form::Ends(4), Form::Counts];
    let case = Case::new(E4M3, [0, 72, 128]);
    target.each(forms.map(|form| Grouped::new(case, form, &sizes)), Grouped::check);
}

/// The labels take several rounds of every warp that looks for runs.
fn few_rows_in_a_large_buffer(target: &Target) {
    let spans = [511..513, 16_380..16_630, 32_765..32_769];
    let grouped = Grouped::at(Case::new(E4M3, [32_769, 8, 16]), Form::Labels, &spans);
    // Hopper looks for the last busy window from the end, and goes down a long group in bands.
    let padded = Grouped {
        zero_padding: 128,
        ..Grouped::at(grouped.case, Form::Labels, &[128..4500, 4608..4609])
    };
    target.each([grouped, padded], Grouped::check);
}

fn zero_padding(target: &Target) {
    let outputs = [(Layout::ROWS, None), (Layout::ODD_OFFSET, Some(4)), (Layout::COLUMNS, None)];
    let all = outputs.map(|(out_layout, expected_rows)| {
        FORMS.map(|form| Grouped {
            zero_padding: 16,
            expected_rows,
            ..Grouped::new(Case { out_layout, ..fp8(0) }, form, &[5, 0, 32, 17])
        })
    });
    target.each_or_half(all.into_iter().flatten(), Grouped::check);
}

fn empty_axes(target: &Target) {
    let all = [
        Grouped::new(Case { k: 0, ..fp8(0) }, Form::Labels, &[5, 40]),
        Grouped::new(Case { n: 0, ..fp8(0) }, Form::Offsets, &[5, 40]),
        Grouped::at(fp8(0), Form::Counts, &[0..0, 0..0]),
        Grouped::at(fp8(9), Form::Labels, &[]),
    ];
    target.each(all, |target, grouped| match grouped.case.n {
        0 => assert!(grouped.run(target, &grouped.generate()).values.is_empty()),
        _ => Grouped::check(target, grouped),
    });
}

/// Each item runs under its own order of warps.
fn bits_repeat(target: &Target) {
    let grouped = Grouped::new(
        Case { data: Data::Gaussian, output: F32, ..fp8(0) },
        Form::Labels,
        &[70, 131],
    );
    let factors = grouped.generate();
    let first = grouped.run(target, &factors);
    grouped.check_live_rows(&factors, &first);
    target.each(0..3, |target, _| grouped.run(target, &factors).assert_equals(&first));
}

fn random_groups(target: &Target) {
    let draw = |seed| {
        let rng = &mut Rng::with_seed(seed);
        let input = [E4M3, E4M3, BF16][rng.usize(..3)];
        let form = [Form::Labels, Form::Offsets, Form::Ends(rng.usize(1..40)), Form::Counts]
            [rng.usize(..4)];
        let for_rows = if form == Form::Counts {
            &Scaling::ALL[..]
        } else {
            &[Scaling::Token, Scaling::Row, Scaling::Tensor]
        };
        let case = Case {
            seed,
            output: crate::FLOATS[rng.usize(..3)],
            scalings: [for_rows[rng.usize(..for_rows.len())], Scaling::ALL[rng.usize(..4)]],
            layouts: [Layout::random(rng), Layout::random(rng)],
            scale_layouts: [Layout::random(rng), Layout::random(rng)],
            out_layout: Layout::random(rng),
            sm_limit: rng.bool().then(|| rng.u32(1..6)),
            dependent_launch: rng.bool(),
            ..Case::new(input, [0, rng.usize(1..20) * [1, 8, 8][rng.usize(..3)], rng.usize(1..300)])
        };
        Grouped {
            zero_padding: [1, rng.usize(1..40)][rng.usize(..2)],
            expected_rows: rng.bool().then(|| rng.usize(..200)),
            ..Grouped::new(case, form, &grouping::random_sizes(rng))
        }
    };
    let count = if target.kind == Kind::Cpu { 200 } else { 10 };
    // Zeros stop where the next group would start, which the check does not model.
    let fair = |grouped: Grouped| match grouped.form {
        Form::Ends(alignment) if grouped.zero_padding > 1 => {
            Grouped { zero_padding: alignment, ..grouped }
        }
        Form::Offsets if grouped.runs.iter().all(|(_, rows)| rows.is_empty()) => {
            Grouped { zero_padding: 1, ..grouped }
        }
        _ => grouped,
    };
    target.each_or_half((0..count).map(draw).map(fair), Grouped::check);
}

/// Short and long groups under the largest tiles of each kind, with several tiles for each block.
pub fn trials(device: &DeviceSpec) -> Vec<Trial> {
    let case = |input| Case { sm_limit: Some(4), ..Case::new(input, [0, 392, 400]) };
    let nn = Case { layouts: [Layout::ROWS, Layout::PADDED_COLUMNS], ..case(BF16) };
    let all = [
        Grouped {
            expected_rows: Some(250),
            ..Grouped::new(case(E4M3), Form::Labels, &[530, 37, 140])
        },
        Grouped { expected_rows: Some(40), ..Grouped::new(case(E4M3), Form::Counts, &[150, 0, 9]) },
        Grouped { expected_rows: Some(60), ..Grouped::new(nn, Form::Offsets, &[1, 270, 61]) },
    ];
    let with_plans = |grouped: Grouped| {
        grouping::largest_of_each_kind(grouped.plans(device)).into_iter().map(move |plan| {
            let grouped = Grouped { tiling: Some(plan.tiling), ..grouped.clone() };
            Trial { plan, check: Box::new(move |target| Grouped::check(target, &grouped)) }
        })
    };
    all.into_iter().flat_map(with_plans).collect()
}

fn every_kind_of_tiling(target: &Target) {
    grouping::check_trials(target, trials);
}

const TALL: Tiling = Tiling {
    is_swapped: false,
    warpgroups: 3,
    row_steps: 1,
    cols: 128,
    cluster: Cluster::Single,
    is_compact: false,
    stages_whole_output: false,
    splits_tail: false,
    is_deep: false,
};

/// Groups on both sides of each number of pieces, and a pair whose second block has no rows.
fn rows_arrive_in_pieces(target: &Target) {
    if target.path() != Some(KernelPath::Hopper) {
        return;
    }
    let pair = Tiling { warpgroups: 2, cluster: Cluster::SharedCols, ..TALL };
    let swapped = Tiling { is_swapped: true, warpgroups: 2, cols: 96, ..TALL };
    let case = Case { sm_limit: Some(2), ..Case::new(E4M3, [0, 136, 272]) };
    let all = [(TALL, Form::Offsets), (pair, Form::Labels), (swapped, Form::Counts)].map(
        |(tiling, form)| Grouped {
            tiling: Some(tiling),
            ..Grouped::new(case, form, &[1, 32, 33, 64, 65, 96, 97, 200, 20])
        },
    );
    target.each_or_half(all, Grouped::check);
}

/// Hopper reads padded labels window by window. Here they are not where the padding suggests.
fn windows_take_any_labels(target: &Target) {
    // The windows of the last two start with dead rows.
    let spans = [0..130, 256..259, 259..300, 310..700, 1024..1025, 1170..1200, 1290..1300];
    let pair = Tiling { warpgroups: 2, cluster: Cluster::SharedCols, ..TALL };
    let swapped = Tiling { is_swapped: true, warpgroups: 1, cols: 32, ..TALL };
    let case = Case { sm_limit: Some(4), ..Case::new(E4M3, [1330, 136, 144]) };
    let all = [
        (128, None, I32, Layout::ROWS),
        (256, Some(TALL), I64, Layout::ROWS),
        (128, Some(pair), I32, Layout::ODD_OFFSET),
        (128, Some(Tiling { cluster: Cluster::SharedRows, ..pair }), I32, Layout::ROWS),
        (128, Some(swapped), I32, Layout::COLUMNS),
    ];
    let all = all.map(|(zero_padding, tiling, indices, out_layout)| Grouped {
        zero_padding,
        indices,
        tiling: tiling.filter(|_| target.path() == Some(KernelPath::Hopper)),
        ..Grouped::at(Case { out_layout, ..case }, Form::Labels, &spans)
    });
    target.each_or_half(all, Grouped::check);
}

/// Each kind has more tiles than stay together, and some left over. Pairs pass their tickets on.
fn heavy_groups_mix_with_light_ones(target: &Target) {
    let sizes: Vec<_> =
        (0..34).map(|group| if group % 11 == 3 { 700 + group } else { group }).collect();
    let case = Case { sm_limit: Some(4), ..Case::new(E4M3, [0, 72, 16]) };
    let tilings = [Cluster::Single, Cluster::SharedRows].map(|cluster| Tiling {
        warpgroups: 1,
        cols: 16,
        cluster,
        ..TALL
    });
    target.each(tilings, |target, &tiling| {
        let tiling = Some(tiling).filter(|_| target.path() == Some(KernelPath::Hopper));
        Grouped::check(target, &Grouped { tiling, ..Grouped::new(case, Form::Offsets, &sizes) });
    });
}

/// The groups' real sizes decide how many tiles the last wave has, and so into how many parts each is cut.
fn last_waves_are_split(target: &Target) {
    if target.path() != Some(KernelPath::Hopper) {
        return;
    }
    let tiling = Some(Tiling { splits_tail: true, ..TALL });
    let case = Case { sm_limit: Some(6), ..Case::new(E4M3, [0, 72, 2320]) };
    let all = [
        (Form::Counts, &[3, 0, 20][..]),
        (Form::Labels, &[200, 1, 1, 1, 5, 70]),
        (Form::Labels, &[33, 0, 40]),
        (Form::Offsets, &[1; 15]),
        (Form::Ends(8), &[0, 0]),
    ];
    target.each(
        all.map(|(form, sizes)| Grouped { tiling, ..Grouped::new(case, form, sizes) }),
        Grouped::check,
    );
}

fn kernels_compile_cleanly(target: &Target) {
    let trials = trials(&DeviceSpec::named("h100").unwrap());
    let spread = trials.iter().enumerate().filter(|(index, trial)| {
        let tiling = trial.plan.tiling;
        tiling.rows() * tiling.cols >= 128 * 192
            || index % 3 == 0
            || crate::kernels::takes_all_tilings()
    });
    target.each(spread, |_, (_, trial)| assert_compiles_cleanly(&trial.plan.kernel));
}

fn a_graph_follows_new_groups(target: &Target) {
    const ROWS: usize = 200;
    let layouts = [[0..70, 70..70, 128..200], [5..6, 6..190, 190..193], [0..200, 0..0, 0..0]];
    let all = layouts.map(|spans| Grouped::at(fp8(ROWS), Form::Labels, &spans));
    let lists =
        all.each_ref().map(|grouped| <[i32; ROWS]>::try_from(&grouped.entries[..]).unwrap());
    // The last layout has no dead rows, so its data serves them all.
    let factors = all[2].generate();
    let (placed, mut out) = all[2].place(&target.stream, &factors);
    grouping::replay_with_entries(
        target,
        &lists,
        &mut out,
        |stream, labels, out| all[2].gemm(&placed, labels).run(stream, out.tensor_mut()),
        |labels, out| {
            let grouped = all.iter().find(|grouped| grouped.entries == labels).unwrap();
            grouped.check_live_rows(&factors, &out.read());
        },
    );
}

//! What a kernel reads before the previous one has ended may be anything.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use ferrogemm::Causal::BottomRight;
use ferrogemm::DType::I64;
use ferrogemm_sim::Simulator;
use ferrogemm_suite::Target;

use super::bound::assert_same;
use super::cache::{Cache, Stored, Table};
use super::case::Case;

/// A volatile load gives `kept * value + added + per_thread * thread`.
#[derive(Clone, Copy, Debug)]
struct Guess {
    kept: i32,
    added: i32,
    per_thread: i32,
}

const GUESSES: [Guess; 6] = [
    Guess { kept: 0, added: 0, per_thread: 0 },
    Guess { kept: 0, added: i32::MAX, per_thread: 0 },
    Guess { kept: -1, added: -7, per_thread: 0 },
    Guess { kept: 0, added: 140, per_thread: 0 },
    // The previous token's lengths, which only sometimes have fewer steps.
    Guess { kept: 1, added: -1, per_thread: 0 },
    // Threads need not agree while the previous kernel writes.
    Guess { kept: 1, added: -90, per_thread: 37 },
];

impl Guess {
    /// The load stays, so that its address is still checked.
    fn spoil(self, line: &str) -> String {
        let Some((_, load)) = line.split_once("ld.volatile.") else { return line.to_owned() };
        let register = load.split([' ', '\t', ',']).find(|word| word.starts_with('%')).unwrap();
        let (bits, term) = if register.starts_with("%rd") { (64, "wide") } else { (32, "term") };
        let Self { kept, added, per_thread } = self;
        format!(
            "{line}
            {{
            .reg .b32 term;
            .reg .b64 wide;
            mov.u32 term, %tid.x;
            mad.lo.s32 term, term, {per_thread}, {added};
            cvt.s64.s32 wide, term;
            mad.lo.s{bits} {register}, {register}, {kept}, {term};
            }}"
        )
    }
}

pub fn stale_guesses_change_no_bit(target: &Target) {
    let gqa = |cache| Case::paged(128, [4, 1], cache);
    let fp8 = Cache { stored: Stored::Fp8, ..Cache::new(16, Table::Dense) };
    let csr = Cache { index_type: I64, ..Cache::new(16, Table::Csr) };
    let ragged = Case { heads: [2, 1], causal: Some(BottomRight), ..Case::ragged(64, &[]) };
    let sparse = Cache::new(64, Table::Indices { has_counts: true });
    // Each with whether it takes the portable path.
    let cases = [
        (gqa(csr).mixing(&[[1, 257], [0, 9], [2, 3]]), false),
        (gqa(fp8).decoding(1, &[3, 385, 0]), false),
        (gqa(csr).decoding(1, &[3, 193]), false),
        (ragged.mixing(&[[1, 257], [2, 0], [3, 9]]), false),
        (Case::latent(8, sparse).decoding(1, &[161, 2]), true),
        (Case::latent(8, sparse).decoding(1, &[161, 2]), false),
        (gqa(Cache::new(16, Table::Dense)).decoding(1, &[3, 193, 0]), true),
    ];
    target.each(cases, |target, (case, is_portable)| {
        let mut spec = target.gpu.as_ref().unwrap().spec().clone();
        (spec.sm_count, spec.forces_portable) = (3, *is_portable);
        let sequences = case.generate();
        let run = |simulator: Simulator| case.run(&simulator.gpu().default_stream(), &sequences);
        let expected = run(Simulator::new(spec.clone(), 0));
        case.assert_close(&expected, &case.expected(&sequences), "with true guesses");
        for (seed, guess) in (0..).zip(GUESSES) {
            let simulator = Simulator::new(spec.clone(), seed);
            let is_spoiled = Arc::new(AtomicBool::new(false));
            let flag = is_spoiled.clone();
            simulator.tamper_with_ptx(move |ptx| {
                flag.fetch_or(ptx.contains("ld.volatile."), Ordering::Relaxed);
                ptx.lines().map(|line| guess.spoil(line) + "\n").collect()
            });
            assert_same(&run(simulator), &expected, &format!("{guess:?}"));
            assert!(is_spoiled.load(Ordering::Relaxed), "the kernel guesses nothing");
        }
    });
}

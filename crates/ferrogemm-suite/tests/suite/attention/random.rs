//! Seeded calls of every form.

use ferrogemm::Causal::{BottomRight, TopLeft};
use ferrogemm::DType::{BF16, F16, F32, I32, I64};
use ferrogemm_suite::{Kind, Layout, Rng, Target};

use super::cache::{Cache, Stored, Table};
use super::case::{Case, JOINED};
use super::{check, takes_all};

const PLAIN: Option<Table> = None;
const PAGED: Option<Table> = Some(Table::Dense);
const SPARSE: Option<Table> = Some(Table::Indices { has_counts: false });

/// What selects a kernel, and nothing else yet.
fn kernel(table: Option<Table>, head_size: usize, stored: Stored) -> Case {
    let dtype = if head_size == 64 { F16 } else { BF16 };
    let cache = table.map(|table| Cache { stored, ..Cache::new(1, table) });
    Case {
        dtype,
        cache,
        scale: (head_size == JOINED).then_some(0.05),
        ..Case::ragged(head_size, &[])
    }
}

/// Those that other tests compile too.
fn common_kernels() -> Vec<Case> {
    let forms = [(PLAIN, 64), (PAGED, 128), (PAGED, JOINED), (PLAIN, 128), (SPARSE, JOINED)];
    forms.map(|(table, head_size)| kernel(table, head_size, Stored::Half)).into()
}

fn all_kernels() -> Vec<Case> {
    let mut cases = Vec::new();
    for size in [64, 96, 128, 192, 256] {
        let forms = [(PLAIN, Stored::Half), (PAGED, Stored::Half), (PAGED, Stored::Fp8)];
        cases.extend(forms.map(|(table, stored)| kernel(table, size, stored)));
    }
    for stored in [Stored::Half, Stored::Fp8, Stored::ScaledFp8] {
        cases.extend([PAGED, SPARSE].map(|table| kernel(table, JOINED, stored)));
    }
    let with_options = |case: Case| {
        (0..16).filter_map(move |bits| {
            let [is_f16, has_window, has_cap, negates] = [1, 2, 4, 8].map(|bit| bits & bit != 0);
            let is_refused =
                is_f16 && case.stored() == Stored::ScaledFp8 || has_window && case.is_sparse();
            (!is_refused).then(|| Case {
                dtype: if is_f16 { F16 } else { BF16 },
                window: has_window.then_some(1),
                soft_cap: has_cap.then_some(3.0),
                scale: if negates { Some(-0.06) } else { case.scale },
                ..case.clone()
            })
        })
    };
    cases.into_iter().flat_map(with_options).collect()
}

/// Draws all that a kernel takes at run time.
fn draw(kernel: &Case, [most_queries, most_keys]: [usize; 2], rng: &mut Rng) -> Case {
    let cache = kernel.cache.map(|cache| Cache {
        page_size: rng.choice([1, 3, 16, 64, 256]).unwrap(),
        table: match kernel.is_sparse() {
            true => Table::Indices { has_counts: rng.bool() },
            false => rng.choice([Table::Dense, Table::Csr, Table::CsrOfFullPages]).unwrap(),
        },
        index_type: rng.choice([I32, I64]).unwrap(),
        heads_first: rng.bool(),
        is_joined: rng.bool(),
        ..cache
    });
    let causal = match cache {
        _ if kernel.is_sparse() => None,
        _ if kernel.window.is_none() && rng.u8(..3) == 0 => None,
        None => rng.choice([TopLeft, BottomRight]),
        Some(_) => Some(BottomRight),
    };
    let (heads, most_queries) = match kernel.is_latent() {
        true => ([rng.choice([8, 16, 24]).unwrap(), 1], most_queries / 16),
        false => (rng.choice([[1, 1], [2, 1], [4, 2], [5, 1]]).unwrap(), most_queries),
    };
    let is_ragged = !kernel.is_sparse() && rng.bool();
    let full = cache.filter(|cache| cache.table == Table::CsrOfFullPages);
    let mut lengths = vec![[0; 2]; rng.usize(1..5)];
    for index in 0..lengths.len() {
        let [queries, keys] = [most_queries, most_keys].map(|most| {
            let most = rng.choice([2, most / 4, most, most]).unwrap();
            rng.usize(..=most)
        });
        let keys = keys.next_multiple_of(full.map_or(1, |cache| cache.page_size));
        lengths[index] = match cache {
            _ if kernel.is_sparse() => [1, keys],
            _ if is_ragged || index == 0 => [queries, keys],
            Some(_) => [lengths[0][0], keys],
            None => lengths[0],
        };
    }
    Case {
        heads,
        lengths,
        is_ragged,
        cache,
        causal,
        window: kernel.window.map(|_| rng.usize(1..most_keys)),
        sinks: rng.choice([None, None, Some(F32), Some(kernel.dtype)]).unwrap(),
        lse_base2: rng.bool(),
        layouts: [(); 4].map(|()| Layout::random(rng)),
        ..kernel.clone()
    }
}

pub fn random_calls(target: &Target) {
    let rng = &mut Rng::with_seed(0);
    let mut all = all_kernels();
    rng.shuffle(&mut all);
    let (count, most) = match target.kind {
        _ if takes_all() => (2 * all.len(), [70, 300]),
        Kind::Cpu => (60, [40, 300]),
        Kind::Sim => (8, [70, 140]),
        Kind::Gpu => (60, [300, 2000]),
    };
    let kernels = if target.kind == Kind::Cpu || takes_all() { all } else { common_kernels() };
    target.each(kernels.iter().cycle().take(count).map(|kernel| draw(kernel, most, rng)), check);
}

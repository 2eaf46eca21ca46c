//! Calls that are refused, each with the argument at fault.

use ferrogemm::Causal::TopLeft;
use ferrogemm::DType::{BF16, E4M3, E5M2, F16, F32, I32, U8};
use ferrogemm::{
    Attention, DType, Error, LatentAttention, PageTable, PagedAttention, Stream, Tensor, TensorMut,
};
use ferrogemm_suite::{Array, Data, Layout, Placed, Rng, Target};

use crate::faults::{assert_blames, assert_lacks_kernel};

/// Lends contiguous views of zeros, which share the memory of their type.
struct Zeros(Vec<Placed>);

impl Zeros {
    fn new(stream: &Stream) -> Self {
        let place =
            |dtype| Placed::input(stream, &Array::filled(dtype, &[1 << 13], 0.0), Layout::ROWS);
        Self([BF16, F16, F32, E4M3, E5M2, U8, I32].map(place).into())
    }

    fn strided(
        &self,
        dtype: DType,
        offset: usize,
        shape: &[usize],
        strides: &[usize],
    ) -> Tensor<'_> {
        let memory = self.0.iter().find(|placed| placed.initial.dtype == dtype).unwrap();
        memory.tensor().as_strided(offset, shape, strides).unwrap()
    }

    fn of(&self, dtype: DType, shape: &[usize]) -> Tensor<'_> {
        let strides: Vec<_> =
            (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        self.strided(dtype, 0, shape, &strides)
    }

    /// For two sequences.
    fn table(&self) -> PageTable<'_> {
        PageTable::dense(self.of(I32, &[2, 3]), self.of(I32, &[2]))
    }
}

pub fn bad_calls_are_refused(target: &Target) {
    let (stream, rng) = (&target.stream, &mut Rng::with_seed(0));
    let mut place = |dtype, shape: &[usize]| {
        Placed::input(stream, &Array::random(dtype, shape, Data::Exact, rng), Layout::ROWS)
    };
    let placed = [
        place(F16, &[4, 5, 64]),
        place(F32, &[4, 5, 64]),
        place(BF16, &[4, 5, 64]),
        place(F16, &[3, 5, 64]),
        place(F16, &[4, 5, 32]),
        place(F16, &[5, 64]),
        place(I32, &[2]),
        place(I32, &[3]),
        place(I32, &[0]),
    ];
    let [x, wide, other, three_heads, small, flat, two, three, none] =
        placed.each_ref().map(Placed::tensor);
    let batch = |count| x.as_strided(0, &[count, 4, 5, 64], &[0, 320, 64, 1]).unwrap();
    let all = |x| Attention::new(x, x, x);
    let no_heads: Tensor<'_> = x.as_strided(0, &[0, 5, 64], x.strides()).unwrap();
    let calls = [
        ("query", all(wide)),
        ("query", all(x.as_strided(0, &[64], &[1]).unwrap())),
        ("query", all(flat).ragged(two, two)),
        ("key", Attention::new(x, other, x)),
        ("key", Attention::new(x, small, small)),
        ("key", Attention::new(x, flat, flat)),
        ("key", Attention::new(x, three_heads, three_heads)),
        ("key", Attention::new(x, no_heads, no_heads)),
        ("key", Attention::new(batch(3), batch(2), batch(2))),
        ("value", Attention::new(x, x, small)),
        ("scale", all(x).scale(f32::NAN)),
        ("scale", all(x).scale(f32::INFINITY)),
        ("query_offsets", all(x).ragged(none, none)),
        ("query_offsets", all(x).ragged(x, two)),
        ("key_offsets", all(x).ragged(two, three)),
        ("out", all(other)),
        ("out", all(three_heads)),
        ("lse", all(x)),
    ];
    let mut out = Placed::blank(stream, F16, &[4, 5, 64], Layout::ROWS);
    let mut lse = Placed::blank(stream, F32, &[5, 4], Layout::ROWS);
    for (name, call) in calls {
        let error = call.run_with_lse(stream, out.tensor_mut(), lse.tensor_mut()).unwrap_err();
        assert!(
            matches!(error, Error::InvalidArgument { argument, .. } if argument == name),
            "{name}: {error}"
        );
    }
    assert!(matches!(all(small).run(stream, out.tensor_mut()), Err(Error::Unsupported(_))));
    out.read().assert_equals(&out.initial);
}

pub fn bad_options_are_refused(target: &Target) {
    let (stream, zeros) = (&target.stream, Zeros::new(&target.stream));
    let x = zeros.of(F16, &[4, 5, 64]);
    let call = Attention::new(x, x, x);
    let wide = zeros.of(F16, &[4, 5, 192]);
    let calls = [
        ("window", call.causal(TopLeft).window(0)),
        ("soft_cap", call.soft_cap(0.0)),
        ("soft_cap", call.soft_cap(-1.0)),
        ("soft_cap", call.soft_cap(f32::NAN)),
        ("soft_cap", call.soft_cap(f32::INFINITY)),
        ("sinks", call.sinks(zeros.of(F32, &[5]))),
        ("sinks", call.sinks(zeros.of(F32, &[1, 4]))),
        ("sinks", call.sinks(zeros.of(BF16, &[4]))),
        ("value", Attention::new(wide, wide, x)),
    ];
    let mut out = Placed::blank(stream, F16, &[4, 5, 64], Layout::ROWS);
    for (name, call) in calls {
        assert_blames(call.run(stream, out.tensor_mut()), name);
    }
    assert_lacks_kernel(call.window(3).run(stream, out.tensor_mut()), "window");
    let result = Attention::new(wide, wide, wide).run(stream, out.tensor_mut());
    assert!(matches!(result, Err(Error::Unsupported(_))), "{result:?}");
    out.read().assert_equals(&out.initial);
}

pub fn bad_paged_calls_are_refused(target: &Target) {
    let (stream, zeros) = (&target.stream, Zeros::new(&target.stream));
    let integers = |shape: &[usize]| zeros.of(I32, shape);
    let (query, cache, table) =
        (zeros.of(F16, &[2, 4, 64]), zeros.of(F16, &[3, 5, 2, 64]), zeros.table());
    let with_query = |query| PagedAttention::new(query, cache, cache, table);
    let with_cache = |cache| PagedAttention::new(query, cache, cache, table);
    let with_values = |values| PagedAttention::new(query, cache, values, table);
    let with_table = |table| PagedAttention::new(query, cache, cache, table);
    let dense = |pages, lengths| with_table(PageTable::dense(pages, lengths));
    let csr =
        |offsets, pages, last| with_table(PageTable::csr(integers(offsets), integers(pages), last));
    let (call, spaced) =
        (with_query(query), zeros.strided(F16, 0, &[3, 5, 2, 64], &[0, 256, 128, 2]));
    let calls = [
        ("query", with_query(zeros.of(F32, &[2, 4, 64]))),
        ("query", with_query(zeros.of(F16, &[4, 64]))),
        ("query", with_query(zeros.of(F16, &[2, 1, 4, 64])).query_offsets(integers(&[3]))),
        ("query_offsets", call.query_offsets(integers(&[0]))),
        ("query_offsets", call.query_offsets(zeros.of(F32, &[3]))),
        ("key_cache", with_cache(zeros.of(BF16, &[3, 5, 2, 64]))),
        ("key_cache", with_cache(zeros.of(F16, &[3, 2, 64]))),
        ("key_cache", with_cache(zeros.of(F16, &[3, 5, 2, 128]))),
        ("key_cache", with_cache(zeros.of(F16, &[3, 5, 0, 64]))),
        ("key_cache", with_cache(spaced)),
        ("key_cache", call.heads_first(true)),
        ("cache", with_cache(zeros.of(F16, &[3, 0, 2, 64]))),
        ("value_cache", with_values(zeros.of(E4M3, &[3, 5, 2, 64]))),
        ("value_cache", with_values(zeros.of(F16, &[2, 5, 2, 64]))),
        ("value_cache", with_values(spaced)),
        ("block_table", dense(integers(&[3, 3]), integers(&[2]))),
        ("block_table", dense(integers(&[2]), integers(&[2]))),
        ("block_table", dense(zeros.of(F32, &[2, 3]), integers(&[2]))),
        ("block_table", call.query_offsets(integers(&[2]))),
        ("lengths", dense(integers(&[2, 3]), integers(&[2, 1]))),
        ("lengths", dense(integers(&[2, 3]), zeros.of(U8, &[2]))),
        ("page_offsets", csr(&[2], &[6], None)),
        ("pages", csr(&[3], &[2, 3], None)),
        ("last_page_lengths", csr(&[3], &[6], Some(integers(&[3])))),
        ("scale", call.scale(f32::NAN)),
        ("key_scale", call.cache_scales(f32::INFINITY, 1.0)),
        ("value_scale", call.cache_scales(1.0, f32::NAN)),
        ("out", with_query(zeros.of(F16, &[2, 1, 4, 64]))),
    ];
    let mut out = Placed::blank(stream, F16, &[2, 4, 64], Layout::ROWS);
    for (name, call) in calls {
        assert_blames(call.run(stream, out.tensor_mut()), name);
    }
    let e5m2 = with_cache(zeros.of(E5M2, &[3, 5, 2, 64]));
    assert_lacks_kernel(e5m2.run(stream, out.tensor_mut()), "key_cache");
    assert_lacks_kernel(call.causal(false).window(3).run(stream, out.tensor_mut()), "window");
    out.read().assert_equals(&out.initial);

    // SAFETY: the call is refused, so nothing is written.
    let in_the_cache = unsafe { TensorMut::assume_writable(query) };
    assert_blames(with_query(out.tensor()).run(stream, in_the_cache), "out");
}

pub fn bad_latent_calls_are_refused(target: &Target) {
    let (stream, zeros) = (&target.stream, Zeros::new(&target.stream));
    let (half, integers) =
        (|shape: &[usize]| zeros.of(BF16, shape), |shape: &[usize]| zeros.of(I32, shape));
    let (query, cache, scaled) =
        (half(&[2, 4, 576]), half(&[3, 2, 576]), zeros.of(U8, &[3, 2, 656]));
    let paged = |query, cache| LatentAttention::paged(query, cache, zeros.table(), 0.1);
    let sparse = |query, cache, indices| LatentAttention::sparse(query, cache, indices, 0.1);
    let (indices, apart) = (integers(&[2, 7]), half(&[3, 2, 512]));
    let chosen = sparse(query, cache, indices);
    let calls = [
        ("query", paged(half(&[2, 4, 512]), cache)),
        ("query", paged(query, cache).query_rope(half(&[2, 4, 64]))),
        ("query", sparse(half(&[2, 1, 4, 576]), cache, indices)),
        ("query_rope", paged(half(&[2, 4, 512]), cache).query_rope(half(&[2, 1, 64]))),
        ("query_rope", paged(half(&[2, 4, 512]), cache).query_rope(zeros.of(F16, &[2, 4, 64]))),
        ("cache", paged(query, apart)),
        ("cache", paged(query, half(&[6, 576]))),
        ("cache", paged(query, half(&[3, 1, 2, 576]))),
        ("cache", paged(query, half(&[3, 0, 576]))),
        ("cache", paged(query, zeros.of(F16, &[3, 2, 576]))),
        ("cache", paged(query, zeros.of(U8, &[3, 2, 576]))),
        ("cache", paged(query, zeros.strided(U8, 0, &[3, 2, 656], &[1314, 657, 1]))),
        (
            "cache",
            sparse(query, zeros.strided(BF16, 0, &[1 << 16, 1 << 16, 576], &[0, 0, 1]), indices),
        ),
        ("cache_rope", paged(query, apart).cache_rope(half(&[3, 1, 64]))),
        ("cache_rope", paged(query, apart).cache_rope(zeros.of(E4M3, &[3, 2, 64]))),
        ("cache_rope", paged(query, scaled).cache_rope(half(&[3, 2, 64]))),
        ("scale", LatentAttention::sparse(query, cache, indices, f32::NAN)),
        ("cache_scale", chosen.cache_scale(f32::INFINITY)),
        ("counts", paged(query, cache).counts(integers(&[2]))),
        ("counts", chosen.counts(integers(&[3]))),
        ("counts", chosen.counts(zeros.of(F32, &[2]))),
        ("indices", sparse(query, cache, integers(&[3, 7]))),
        ("indices", sparse(query, cache, integers(&[2]))),
        ("indices", sparse(query, cache, zeros.of(F32, &[2, 7]))),
        ("query_offsets", chosen.query_offsets(integers(&[3]))),
        ("causal", chosen.causal(true)),
        ("window", chosen.window(3)),
        ("out", paged(half(&[2, 3, 576]), cache)),
    ];
    let mut out = Placed::blank(stream, BF16, &[2, 4, 512], Layout::ROWS);
    for (name, call) in calls {
        assert_blames(call.run(stream, out.tensor_mut()), name);
    }
    let unsupported = [
        ("query", paged(zeros.of(F16, &[2, 4, 576]), scaled)),
        ("cache", paged(query, zeros.of(E5M2, &[3, 2, 576]))),
    ];
    for (name, call) in unsupported {
        assert_lacks_kernel(call.run(stream, out.tensor_mut()), name);
    }
    out.read().assert_equals(&out.initial);
}

pub fn misaligned_caches_are_refused(target: &Target) {
    let (stream, zeros) = (&target.stream, Zeros::new(&target.stream));
    let mut out = Placed::blank(stream, F16, &[2, 4, 64], Layout::ROWS);
    let (query, aligned) = (zeros.of(F16, &[2, 4, 64]), zeros.of(F16, &[3, 5, 1, 64]));
    for (offset, row) in [(4, 64), (0, 68)] {
        let odd = zeros.strided(F16, offset, aligned.shape(), &[5 * row, row, 0, 1]);
        for (name, keys, values) in [("key_cache", odd, aligned), ("value_cache", aligned, odd)] {
            let call = PagedAttention::new(query, keys, values, zeros.table());
            assert_blames(call.run(stream, out.tensor_mut()), name);
        }
    }
}

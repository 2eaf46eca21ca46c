//! Reads single fields of a scheme, and says which one is wrong.

use serde_json::Value;

use crate::json;

const LARGEST_BLOCK: f64 = (1 << 20) as f64;

pub(super) type Checked<T = ()> = Result<T, String>;

/// `known` says what can be read instead.
pub(super) fn expect(
    fields: &Value,
    name: &str,
    known: &str,
    is_known: impl Fn(&Value) -> bool,
) -> Checked {
    if is_known(&fields[name]) {
        return Ok(());
    }
    let found = json::text_of(&fields[name]);
    Err(format!("unknown scheme, with {name} {found:.40}. Only {known} can be read"))
}

/// The field is absent or one of `words`, in any case.
pub(super) fn expect_word(fields: &Value, name: &str, words: &[&str]) -> Checked {
    expect(fields, name, &words.join(", "), |word| word.is_null() || is_among(word, words))
}

pub(super) fn is_among(value: &Value, words: &[&str]) -> bool {
    value.as_str().is_some_and(|text| words.iter().any(|word| text.eq_ignore_ascii_case(word)))
}

/// The values of an object.
pub(super) fn members(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_object().into_iter().flat_map(|fields| fields.values())
}

pub(super) fn size(value: &Value) -> Option<usize> {
    let is_size = |size: &f64| size.fract() == 0.0 && (1.0..=LARGEST_BLOCK).contains(size);
    value.as_f64().filter(is_size).map(|size| size as usize)
}

pub(super) fn block(fields: &Value, name: &str) -> Checked<Option<[usize; 2]>> {
    match fields[name].as_array().map(|sizes| sizes.iter().map(size).collect::<Vec<_>>()).as_deref()
    {
        None if fields[name].is_null() => Ok(None),
        Some(&[Some(rows), Some(cols)]) => Ok(Some([rows, cols])),
        _ => Err(format!("{name}: expected two sizes, got {:.40}", fields[name].to_string())),
    }
}

pub(super) fn strings(fields: &Value, name: &str) -> Checked<Vec<String>> {
    if fields[name].is_null() {
        return Ok(Vec::new());
    }
    let list = fields[name].as_array();
    list.and_then(|list| list.iter().map(|item| item.as_str().map(String::from)).collect())
        .ok_or_else(|| format!("{name}: expected a list of strings"))
}

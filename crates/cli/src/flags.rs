//! Reading flags with the parsers of the heap's own variables, so that the two always agree.

use rdma_heap::Settings;
use rdma_heap::Size;
use rdma_heap::internal::VARIABLES;

/// A size above zero.
///
/// # Errors
/// What is wrong with the text.
pub fn size(text: &str) -> Result<usize, String> {
    match Size::parse(text) {
        Ok(Size(0)) => Err("it must be at least one byte".into()),
        Ok(Size(bytes)) => Ok(bytes),
        Err(problem) => Err(format!("it {problem}")),
    }
}

/// A parser that passes on any text that the variable `name` would take.
///
/// # Panics
/// If the heap has no such variable.
pub fn setting(name: &str) -> impl Fn(&str) -> Result<String, String> + Clone + use<> {
    let apply = VARIABLES.iter().find(|variable| variable.name == name).expect(name).apply;
    move |text| match apply(Settings::new(), text.trim()) {
        Ok(_) => Ok(text.into()),
        Err(problem) => Err(format!("it {problem}")),
    }
}

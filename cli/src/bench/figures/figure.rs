//! One drawing.

/// Every figure has this width.
pub const WIDTH: u32 = 760;

pub struct Figure {
    /// A whole `<svg>` element.
    pub svg: String,
    pub height: u32,
}

/// Others' text as a label: without control characters, and cut to `most` characters in the middle,
/// since both the start and the end may tell names apart.
pub fn label(text: &str, most: usize) -> String {
    let all = Vec::from_iter(crate::output::plain(text).chars());
    if all.len() <= most {
        return String::from_iter(all);
    }
    let end = most / 2;
    all[..most - end - 1].iter().chain(&['…']).chain(&all[all.len() - end..]).collect()
}

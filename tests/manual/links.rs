//! Every link between the manual's pages leads to a file, and to a heading in it.

use std::fs;
use std::path::Path;

use regex::Regex;

/// As GitHub names them.
fn anchors(page: &Path) -> Vec<String> {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        words.replace(|it: char| !it.is_alphanumeric() && !"-_".contains(it), "")
    };
    let text = fs::read_to_string(page).unwrap();
    text.lines().filter(|line| line.starts_with('#')).map(anchor).collect()
}

#[test]
fn every_link_leads_somewhere() {
    let link = Regex::new(r"\]\(([\w./-]*)(?:#([^)]+))?\)").unwrap();
    let files = ["../..", "../../docs"].into_iter().flat_map(|it| fs::read_dir(it).unwrap());
    let pages =
        files.map(|it| it.unwrap().path()).filter(|it| it.extension() == Some("md".as_ref()));
    let (mut count, mut broken) = (0, Vec::new());
    for page in pages {
        for found in link.captures_iter(&fs::read_to_string(&page).unwrap()) {
            let target =
                if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            let has = |anchor: &str| anchors(&target).iter().any(|it| it == anchor);
            if !target.exists() || found.get(2).is_some_and(|anchor| !has(anchor.as_str())) {
                broken.push(format!("{}: {}", page.display(), &found[0]));
            }
            count += 1;
        }
    }
    assert!(count > 0 && broken.is_empty(), "{broken:#?}");
}

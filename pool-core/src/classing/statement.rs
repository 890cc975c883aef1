//! One statement's tokens, and the ways to look at them.

use super::lexer::Token;

/// A word in lower case, so that it can be matched. Empty if it is longer than any keyword or
/// built-in function.
pub(super) struct Lower {
    bytes: [u8; 64],
    len: usize,
}

impl Lower {
    pub(super) fn new(word: &str) -> Self {
        let mut bytes = [0; 64];
        let len = bytes.get_mut(..word.len()).map_or(0, |bytes| {
            bytes.copy_from_slice(word.as_bytes());
            bytes.make_ascii_lowercase();
            bytes.len()
        });
        Self { bytes, len }
    }

    pub(super) fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.len]).unwrap_or_default()
    }
}

/// The tokens of one statement, with matched parentheses.
///
/// Any index may be asked about: outside the statement there is a semicolon.
#[derive(Clone, Copy)]
pub(super) struct Statement<'a>(pub(super) &'a [Token<'a>]);

impl<'a> Statement<'a> {
    pub(super) fn len(self) -> usize {
        self.0.len()
    }

    pub(super) fn token(self, at: usize) -> Token<'a> {
        self.0.get(at).copied().unwrap_or(Token::Semicolon)
    }

    pub(super) fn before(self, at: usize) -> Token<'a> {
        self.token(at.wrapping_sub(1))
    }

    /// What is left from `at` on.
    pub(super) fn tail(self, at: usize) -> Self {
        Self(self.0.get(at..).unwrap_or_default())
    }

    /// The word at `at`, unless it is part of a dotted name or a variable. Otherwise empty.
    fn bare_word(self, at: usize) -> &'a str {
        match (
            self.before(at),
            self.token(at),
            self.token(at.wrapping_add(1)),
        ) {
            (Token::Dot | Token::UserVariable | Token::SystemVariable, ..) | (.., Token::Dot) => "",
            (_, Token::Word(word), _) => word,
            _ => "",
        }
    }

    pub(super) fn keyword(self, at: usize) -> Lower {
        Lower::new(self.bare_word(at))
    }

    /// Whether one of `keywords` stands at `at`.
    pub(super) fn is(self, at: usize, keywords: &[&str]) -> bool {
        let word = self.bare_word(at);
        keywords
            .iter()
            .any(|keyword| word.eq_ignore_ascii_case(keyword))
    }

    /// Whether one of `keywords` stands just before `at`.
    pub(super) fn follows(self, at: usize, keywords: &[&str]) -> bool {
        self.is(at.wrapping_sub(1), keywords)
    }

    /// The first index from `at` on that holds none of `keywords`.
    pub(super) fn skip(self, mut at: usize, keywords: &[&str]) -> usize {
        while self.is(at, keywords) {
            at += 1;
        }
        at
    }

    /// The index past the token at `at`, or past the whole group if it opens one.
    pub(super) fn step_over(self, at: usize) -> usize {
        match self.token(at) {
            Token::Open(length) => at + length + 1,
            _ => at + 1,
        }
    }

    /// The first of `keywords` outside parentheses.
    pub(super) fn find(self, keywords: &[&str]) -> Option<usize> {
        std::iter::successors(Some(0), |&at| Some(self.step_over(at)))
            .take_while(|&at| at < self.len())
            .find(|&at| self.is(at, keywords))
    }

    /// Whether `phrase` occurs, word after word.
    pub(super) fn has_phrase(self, phrase: &[&str]) -> bool {
        (0..self.len()).any(|at| self.phrase_at(at, phrase))
    }

    pub(super) fn phrase_at(self, at: usize, phrase: &[&str]) -> bool {
        (at..).zip(phrase).all(|(at, word)| self.is(at, &[word]))
    }

    /// The name at `at`, quoted or not.
    pub(super) fn name(self, at: usize) -> Option<&'a str> {
        match self.token(at) {
            Token::Word(name) | Token::Quoted(name) => Some(name),
            _ => None,
        }
    }

    /// Whether `name` occurs anywhere, also quoted or as part of a dotted name.
    pub(super) fn mentions(self, name: &str) -> bool {
        (0..self.len()).any(|at| self.name(at).is_some_and(|n| n.eq_ignore_ascii_case(name)))
    }
}

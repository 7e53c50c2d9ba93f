// The examples' command lines: words, and options as `--name value`.

#pragma once

#include <charconv>
#include <cstdio>
#include <focus.hpp>
#include <map>
#include <set>

class Arguments {
 public:
  Arguments(int count, char** given, const std::set<std::string>& known) {
    for (int n = 1; n < count; ++n) {
      const std::string word = given[n];
      if (word == "--help" || word == "-h") {
        wants_help = true;
      } else if (word.rfind("--", 0) != 0) {
        words.push_back(word);
      } else if (!known.count(word)) {
        throw std::invalid_argument("There is no option " + word + ". See --help.");
      } else if (++n == count) {
        throw std::invalid_argument(word + " needs a value.");
      } else {
        options_[word] = given[n];
      }
    }
  }

  const char* text(const std::string& name) const {
    return options_.count(name) ? options_.at(name) : nullptr;
  }

  // False, with `value` untouched, if the option was not given.
  template <class Number>
  bool read(const std::string& name, Number& value) const {
    if (text(name)) value = parse<Number>(text(name), name);
    return text(name);
  }

  template <class Number>
  static Number parse(const std::string& word, const std::string& role) {
    Number value{};
    const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    if (error != std::errc() || *end)
      throw std::invalid_argument("'" + word + "' is not a number that suits " + role + ".");
    return value;
  }

  focus::Engine load_engine() const {
    focus::LoadOptions options;
    options.backend = text("--backend");
    options.bundle = text("--bundle");
    read("--threads", options.threads);
    const focus::Engine engine(words[0], options);
    std::fprintf(stderr, "Running on %s\n", engine.info().backend);
    return engine;
  }

  int show_usage(const char* usage) const {
    std::fputs(usage, wants_help ? stdout : stderr);
    return wants_help ? 0 : 2;
  }

  std::vector<std::string> words;
  bool wants_help = false;

 private:
  std::map<std::string, const char*> options_;
};

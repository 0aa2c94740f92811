// Runs the inputs in a corpus file, one line of hexadecimal each, without libFuzzer.
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <string>
#include <vector>

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size);

int main(int argc, char** argv) {
  std::ifstream corpus(argc == 2 ? argv[1] : "");
  int count = 0;
  for (std::string line; std::getline(corpus, line);) {
    std::vector<std::uint8_t> input;
    for (std::size_t at = 0; at < line.size(); at += 2) {
      input.push_back(std::stoi(line.substr(at, 2), nullptr, 16));
    }
    std::fprintf(stderr, "Line %d\n", ++count);
    LLVMFuzzerTestOneInput(input.data(), input.size());
  }
  if (count == 0) std::fputs("Expected one argument: a corpus file that is not empty.\n", stderr);
  return count > 0 ? 0 : 1;
}

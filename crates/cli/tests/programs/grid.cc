// Holds memory through the standard library's containers, which the profile must see past.
#include <map>
#include <string>
#include <vector>

namespace mesh {
template <typename Cell> struct Grid {
    std::vector<Cell> cells;
    __attribute__((noipa)) void refine(std::size_t count) { cells.resize(count); }
};

// It is inlined, so only debug information has its name.
__attribute__((always_inline)) inline void label(std::map<int, std::string> &labels) {
    for (int i = 0; i < 20000; i++) labels[i] = std::string(1000, 'x');
}
}

int main() {
    mesh::Grid<double> grid;
    std::map<int, std::string> labels;
    grid.refine(8 << 20);
    mesh::label(labels);
}

// state[v * n + i] is variable v of cell i.
typedef struct {
    float density, energy;
    float3 momentum;
} Cell;

Cell cell_at(global const float *state, int i, int n) {
    Cell cell = {state[i], state[4 * n + i], (float3)(state[n + i], state[2 * n + i], state[3 * n + i])};
    return cell;
}

// Adds half of the cell's flux through the face, and returns its fastest wave.
float add_flux(Cell *sum, Cell cell, float3 normal) {
    float pressure = (GAMMA - 1) * (cell.energy - dot(cell.momentum, cell.momentum) / (2 * cell.density));
    float speed = dot(cell.momentum, normal) / cell.density;
    sum->density += cell.density * speed / 2;
    sum->momentum += (cell.momentum * speed + pressure * normal) / 2;
    sum->energy += (cell.energy + pressure) * speed / 2;
    return fabs(speed) + sqrt(GAMMA * pressure / cell.density * dot(normal, normal));
}

kernel void flux(global float *outflow, global const float *state, global const int *neighbours,
                 global const float *normals, int n) {
    int i = get_global_id(0);
    Cell own = cell_at(state, i, n), sum = {0, 0, (float3)(0)};
    for (int face = 0; face < FACES; face++) {
        Cell other = cell_at(state, neighbours[face * n + i], n);
        global const float *at = normals + 3 * face * n + i;
        float3 normal = (float3)(at[0], at[n], at[2 * n]);
        float wave = add_flux(&sum, own, normal);
        wave = fmax(wave, add_flux(&sum, other, normal)) / 2;
        sum.density -= wave * (other.density - own.density);
        sum.momentum -= wave * (other.momentum - own.momentum);
        sum.energy -= wave * (other.energy - own.energy);
    }
    outflow[i] = sum.density;
    outflow[n + i] = sum.momentum.x;
    outflow[2 * n + i] = sum.momentum.y;
    outflow[3 * n + i] = sum.momentum.z;
    outflow[4 * n + i] = sum.energy;
}

kernel void advance(global float *later, global const float *state, global const float *outflow, float step) {
    int i = get_global_id(0);
    later[i] = state[i] - step * outflow[i];
}
